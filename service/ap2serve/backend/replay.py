"""CUDA graphs: each shape's launches are captured once, on buffers of its own, and then replayed."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.backend.devices import import_onnxruntime
from ap2serve.backend.ort import Feeds

_NOT_CAPTURED = -1


class _Capture(NamedTuple):
    inputs: dict[str, Any]
    binding: Any
    options: Any


class Replay:
    """For one thread only, since onnxruntime keeps its captures by thread."""

    def __init__(self, session: Any, device_name: str, index: int) -> None:
        self._session, self._place = session, (device_name, index)
        self._onnxruntime = import_onnxruntime()
        self._output_names = [value.name for value in session.get_outputs()]
        self._buffers: dict[tuple[str, tuple[int, ...]], Any] = {}
        self._captures: dict[frozenset[tuple[str, tuple[int, ...]]], _Capture] = {}

    def run(self, output_names: list[str], feeds: Feeds) -> list[NDArray[Any]]:
        shapes = frozenset((name, array.shape) for name, array in feeds.items())
        if shapes not in self._captures:
            self._captures[shapes] = self._bind(feeds)
        capture = self._captures[shapes]
        # The keys of the sampling masks are among these inputs, so a replay draws new masks.
        for name, array in feeds.items():
            capture.inputs[name].update_inplace(np.ascontiguousarray(array))
        capture.binding.synchronize_inputs()
        self._session.run_with_iobinding(capture.binding, capture.options)
        outputs = dict(zip(self._output_names, capture.binding.copy_outputs_to_cpu(), strict=True))
        return [np.array(outputs[name]) for name in output_names]  # on the CPU they are views of the buffers

    def _bind(self, feeds: Feeds) -> _Capture:
        capture = _Capture({}, self._session.io_binding(), self._run_options(len(self._captures)))
        for name, array in feeds.items():
            capture.inputs[name] = self._buffer(name, array)
            capture.binding.bind_ortvalue_input(name, capture.inputs[name])
        examples = self._session.run(None, feeds, self._run_options(_NOT_CAPTURED))
        for name, example in zip(self._output_names, examples, strict=True):
            capture.binding.bind_ortvalue_output(name, self._buffer(name, example))
        return capture

    def _buffer(self, name: str, like: NDArray[Any]) -> Any:
        if (name, like.shape) not in self._buffers:
            allocate = self._onnxruntime.OrtValue.ortvalue_from_shape_and_type
            self._buffers[name, like.shape] = allocate(like.shape, like.dtype.type, *self._place)
        return self._buffers[name, like.shape]

    def _run_options(self, graph_id: int) -> Any:
        options = self._onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        return options
