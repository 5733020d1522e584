"""Runs a bundle's graphs on a device."""

import threading
from collections.abc import Callable
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from ap2serve.backend.devices import Device
from ap2serve.backend.sessions import Session
from ap2serve.errors import Ap2Error, BundleError
from ap2serve.format.bundle import AnyManifest, Bundle
from ap2serve.format.graphs import CHECK_INPUT_VARIANCE, CHECK_SAMPLES, CHECK_SEED, STEM, Graph
from ap2serve.inference.sampling import Sampler, chunk_rows
from ap2serve.inference.task import TASKS, AnyScores, Columns, Floats, Task, joined

CHECK_TOLERANCE = 2e-3

# Values in one pass's largest tensor. Larger batches are split: on a CPU they only fall out of cache.
_PASS_VALUES = {"cpu": 1 << 20, "cuda": 1 << 27}


class Runtime(Generic[AnyManifest, AnyScores]):
    """Thread-safe. A graph is used only after it has reproduced the bundle's stored outputs on this device."""

    def __init__(self, bundle: Bundle[AnyManifest], device: Device, *, native: bool = True) -> None:
        self.manifest = bundle.manifest
        self.task: Task[AnyManifest, AnyScores] = TASKS[self.manifest.task](self.manifest)
        self.device = device
        self._bundle, self._native = bundle, native
        self._loaded: dict[Graph, Session | Sampler] = {}
        self._loading = threading.Lock()
        self._pass_size = max(_PASS_VALUES[device.name] // self.manifest.largest_activation, 1)
        usual = [self.load(graph) for graph in self.task.usual_graphs]
        self.kernels: str = next(runner.kernels for runner in usual if isinstance(runner, Session))

    def run(
        self,
        inputs: NDArray[Any],
        method: str,
        *,
        calibration: str = "full",
        input_variance: float = 0.0,
        seed: int = 0,
        cancelled: Callable[[], bool] | None = None,
    ) -> AnyScores:
        """Scores a batch of the task's inputs by `ap1`, `ap2` or `mc-N`."""
        task = self.task
        runner = self.load(task.graph(method, calibration, input_variance))
        tensor, temperature = task.network_input(inputs), task.temperature(method, calibration)
        outputs = self._outputs(runner, tensor, method, temperature, input_variance, seed, cancelled)
        return task.scores(outputs, method, calibration)

    def load(self, graph: Graph) -> Session | Sampler:
        if graph not in self._loaded:
            with self._loading:
                if graph not in self._loaded:
                    self._loaded[graph] = self._open(graph)
        return self._loaded[graph]

    def outputs_to_check(self, runner: Session | Sampler, inputs: NDArray[Any]) -> Columns:
        """A graph's own outputs, under the settings of the stored checks."""
        tensor = self.task.network_input(inputs)
        return self._outputs(runner, tensor, f"mc-{CHECK_SAMPLES}", 1.0, CHECK_INPUT_VARIANCE, CHECK_SEED)

    def _outputs(
        self,
        runner: Session | Sampler,
        tensor: Floats,
        method: str,
        temperature: float,
        input_variance: float,
        seed: int,
        cancelled: Callable[[], bool] | None = None,
    ) -> Columns:
        if isinstance(runner, Sampler):
            samples = int(method.removeprefix("mc-"))
            return runner.tallied(
                self.task.tally, tensor, samples, seed, temperature, input_variance, cancelled
            )
        settings = {"temperature": temperature, "input_variance": input_variance}
        feeds = {
            name: np.array([settings[name]], np.float32) for name in runner.input_names if name in settings
        }
        parts = (tensor[start : start + self._pass_size] for start in range(0, len(tensor), self._pass_size))
        return joined(
            [
                dict(zip(runner.output_names, runner.run({"input": part, **feeds}), strict=True))
                for part in parts
            ]
        )

    def _open(self, graph: Graph) -> Session | Sampler:
        def session(name: str, max_rows: int) -> Session:
            return Session(self._bundle.graph(name), self.device, native=self._native, max_rows=max_rows)

        images = min(self._pass_size, self.device.batch_size)
        rows = chunk_rows(self.manifest.largest_activation, self.device.name)
        try:
            body = session(graph.name, rows if graph.family == "mc" else images)
            runner: Session | Sampler = body
            if graph.family == "mc":
                runner = Sampler(None if graph.input_noise else session(STEM, images), body, rows)
            self._check(graph, runner, CHECK_TOLERANCE * body.tolerance_factor)
        except Ap2Error:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise BundleError(f"{self._bundle.path / graph.name}.onnx does not run: {error}") from error
        return runner

    def _check(self, graph: Graph, runner: Session | Sampler, tolerance: float) -> None:
        task, stored, where = self.task, self._bundle.checks(), f"{self._bundle.path / graph.name}.onnx"
        outputs = self.outputs_to_check(runner, stored[task.checked_on])
        if (width := next(iter(outputs.values())).shape[1]) != len(task.output_names):
            raise BundleError(f"{where} has {width} {task.outputs_are}, unlike its manifest.")
        outputs.pop("distance", None)  # stored as a novelty, which depends on the manifest's quantiles
        for field, found in outputs.items():
            error = relative_error(found, stored[f"{graph.name}/{field}"])
            if not error <= tolerance:
                raise BundleError(
                    f"{where} gives {field} that are off by {error:.2g} from its stored check on "
                    f"{self.device.name}. Its manifest was edited, or this hardware computes it wrongly."
                )


def relative_error(found: Floats, expected: Floats) -> float:
    """The largest difference: absolute for values up to 1, and relative to the largest value beyond."""
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))
