"""One graph, ready to run on a device in the fastest form that gives the right numbers."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, ValueInfoProto, helper

from ap2serve.devices import Device
from ap2serve.engine import ONE_CORE, block_size, open_blocked, open_session, session_options
from ap2serve.errors import DeviceError
from ap2serve.ops.functions import DOMAIN
from ap2serve.ops.native import FUNCTIONS, cpu_library

Feeds = dict[str, NDArray[Any]]

logger = logging.getLogger(__name__)


class _Runner(Protocol):
    def run(self, output_names: list[str], feeds: Feeds, /) -> list[NDArray[Any]]: ...


class _Form(NamedTuple):
    kernels: str
    layout: str
    open: Callable[[], _Runner]


class Session:
    """Safe to run from several threads at once.

    Any form other than the ONNX functions on the CPU is first compared with those, on made-up inputs.
    """

    def __init__(self, model: ModelProto, device: Device, *, native: bool = True) -> None:
        constants = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in constants]
        self.input_names = [value.name for value in inputs]
        self.output_names = [value.name for value in model.graph.output]
        for form in _cpu_forms(model, device) if native else ():
            try:
                self._runner = form.open()
                if any(node.domain == DOMAIN for node in model.graph.node):
                    self._check(model, inputs)
            except Exception as error:  # whatever is wrong with a fast form, the next one may do
                logger.warning(
                    "Graph %s cannot use the %s kernels in the %s layout, and falls back to a slower form: %s",
                    *(model.graph.name, form.kernels, form.layout, error),
                )
            else:
                self.kernels, self.layout = form.kernels, form.layout
                return
        self._runner = open_session(model, device, session_options(device))
        self.kernels, self.layout = FUNCTIONS, "plain"

    def run(self, feeds: Feeds) -> list[NDArray[Any]]:
        return self._runner.run(self.output_names, feeds)

    def _check(self, model: ModelProto, inputs: list[ValueInfoProto]) -> None:
        portable = open_session(model, ONE_CORE, session_options(ONE_CORE))
        feeds = _made_up(inputs)
        for name, got, expected in zip(
            self.output_names, self.run(feeds), portable.run(None, feeds), strict=True
        ):
            allowed = 1e-3 * np.abs(expected).max(initial=0) + 1e-5
            if got.shape != expected.shape or not np.all(np.abs(got - expected) <= allowed):
                raise DeviceError(f"its output {name} differs from that of the portable graph")


def _cpu_forms(model: ModelProto, device: Device) -> Iterator[_Form]:
    library = cpu_library()
    if library is None:
        return
    if block_size() > 1 and any(node.domain == DOMAIN for node in model.graph.node):
        yield _Form(library.kernels, "blocked", partial(open_blocked, model, device, library))
    yield _Form(
        library.kernels, "plain", lambda: open_session(model, device, session_options(device, library))
    )


def _made_up(inputs: list[ValueInfoProto]) -> Feeds:
    """Two of everything. Floats are positive and integers 0 or 1, which suits every role an input has."""
    generator = np.random.default_rng(0)
    feeds = {}
    for value in inputs:
        tensor = value.type.tensor_type
        shape = [dim.dim_value or 2 for dim in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        numbers = generator.uniform(0.1, 2, shape) if dtype.kind == "f" else np.indices(shape).sum(0) % 2
        feeds[value.name] = np.asarray(numbers, dtype)
    return feeds
