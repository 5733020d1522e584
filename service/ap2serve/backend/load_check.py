"""The check at load: a faster setup must give what the portable graph gives, the ONNX functions on the CPU."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, ValueInfoProto, helper

from ap2serve.backend.ort import ONE_CORE, Feeds, Runner, open_session, session_options
from ap2serve.errors import DeviceError

CHECK_SIZE = 2


class LoadCheck:
    def __init__(self, model: ModelProto) -> None:
        self._model = model

    def compare(self, runner: Runner, tolerance_factor: float) -> None:
        feeds, wanted = self._reference
        for (name, expected), got in zip(wanted.items(), runner.run(list(wanted), feeds), strict=True):
            allowed = tolerance_factor * (1e-3 * np.abs(expected).max(initial=0) + 1e-5)
            if got.shape != expected.shape or not np.all(np.abs(got - expected) <= allowed):
                raise DeviceError(f"its output {name} differs from that of the portable graph")

    @cached_property
    def _reference(self) -> tuple[Feeds, dict[str, NDArray[Any]]]:
        """Its session, with a copy of the weights, is gone when this returns."""
        # Another seed than warming used, so that a replay that ignores its inputs is caught.
        feeds = made_up_feeds(self._model, CHECK_SIZE, seed=1)
        outputs = open_session(self._model, ONE_CORE, session_options(ONE_CORE)).run(None, feeds)
        names = (value.name for value in self._model.graph.output)
        return feeds, {name: output.copy() for name, output in zip(names, outputs, strict=True)}


def inputs_of(model: ModelProto) -> list[ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def made_up_feeds(model: ModelProto, size: int, seed: int = 0) -> Feeds:
    """Each free axis has this size. Floats are positive and integers valid rows, which suits any input."""
    generator = np.random.default_rng(seed)
    feeds = {}
    for value in inputs_of(model):
        tensor = value.type.tensor_type
        shape = [dim.dim_value or size for dim in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = (
            generator.uniform(0.1, 2, shape)
            if dtype.kind == "f"
            else (np.indices(shape).sum(0) + seed) % size
        )
        feeds[value.name] = np.asarray(values, dtype)
    return feeds
