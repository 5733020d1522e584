"""One graph, ready to run on a device in the fastest setup that gives the right numbers."""

import logging
from typing import Any, Protocol

from numpy.typing import NDArray
from onnx import ModelProto

from ap2serve.backend.cpu_setups import cpu_setups
from ap2serve.backend.devices import GPU_BATCH_SIZE, Device
from ap2serve.backend.gpu_setups import gpu_setups, loss_between
from ap2serve.backend.load_check import LoadCheck, inputs_of
from ap2serve.backend.ort import Feeds, Runner, Setup
from ap2serve.errors import DeviceError, GpuLostError, GpuMemoryError

logger = logging.getLogger(__name__)


class Runnable(Protocol):
    """A `Session`, or what stands in for one."""

    input_names: list[str]
    output_names: list[str]

    def run(self, feeds: Feeds) -> list[NDArray[Any]]: ...


class Session:
    """Safe to run from several threads at once. It keeps no reference to the model.

    Native kernels, the blocked layout and anything on a GPU must first pass the check at load.
    `native=False` asks for the ONNX functions on either device. A GPU takes `max_rows` rows at most in one
    run, and splits larger inputs. `rounding` widens the check, for a graph in a lower precision.
    """

    def __init__(
        self,
        model: ModelProto,
        device: Device,
        *,
        native: bool = True,
        max_rows: int = GPU_BATCH_SIZE,
        rounding: float = 1.0,
    ) -> None:
        self.input_names = [value.name for value in inputs_of(model)]
        self.output_names = [value.name for value in model.graph.output]
        on_gpu = device.name == "cuda"
        setups = gpu_setups(model, device, native, max_rows) if on_gpu else cpu_setups(model, device, native)
        setup, self._runner = _first_that_works(
            [s._replace(tolerance_factor=max(s.tolerance_factor, rounding)) for s in setups], model, on_gpu
        )
        self.kernels, self.layout, self.steps = setup.kernels, setup.layout, setup.steps
        self.tolerance_factor = setup.tolerance_factor

    def run(self, feeds: Feeds, output_names: list[str] | None = None) -> list[NDArray[Any]]:
        return self._runner.run(output_names or self.output_names, feeds)


def _first_that_works(setups: list[Setup], model: ModelProto, on_gpu: bool) -> tuple[Setup, Runner]:
    check, name, causes = LoadCheck(model), model.graph.name, list[str]()
    for setup in setups:
        try:
            runner = _checked(setup, check)
        except (GpuLostError, GpuMemoryError):  # no other setup would do better
            raise
        except Exception as error:  # whatever is wrong with this setup, the next one may do
            if setup is not setups[-1]:
                causes.append(str(error))
                continue
            if isinstance(error, DeviceError) and on_gpu:
                raise DeviceError(
                    f"Graph {name} cannot run on the GPU: {error}. Use --device cpu."
                ) from error
            raise
        if causes:
            loss = loss_between(setups[0], setup) or f"to {setup.kernels} in the {setup.layout} layout"
            logger.warning("Graph %s falls back %s. The cause: %s", name, loss, causes[0])
        return setup, runner
    raise AssertionError("every device has a setup")


def _checked(setup: Setup, check: LoadCheck) -> Runner:
    runner = setup.open()
    if setup.needs_check:
        check.compare(runner, setup.tolerance_factor)
    return runner
