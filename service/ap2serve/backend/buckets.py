"""Running a graph on a few fixed shapes, in buffers that stay on the device.

Each new input shape repeats cuDNN's search for algorithms, and a CUDA graph replays only on the buffers it
was captured with. This is tested on the CPU provider; it has not yet run on a GPU.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.backend.devices import import_onnxruntime

Feeds = dict[str, NDArray[Any]]

# onnxruntime keeps captured graphs by thread, and a capture fails if another thread uses the GPU meanwhile.
_DEVICE_THREAD = ThreadPoolExecutor(1, "ap2-device")


class _Bucket(NamedTuple):
    inputs: dict[str, Any]
    binding: Any
    options: Any


class Buckets:
    """Pads each named first axis to a power of two, and cuts the outputs back."""

    def __init__(self, session: Any, device_name: str) -> None:
        self._session, self._device_name = session, device_name
        self._onnxruntime = import_onnxruntime()
        self._axes = {
            value.name: value.shape[0]
            for value in (*session.get_inputs(), *session.get_outputs())
            if value.shape and isinstance(value.shape[0], str)
        }
        self._buckets: dict[tuple[tuple[int, ...], ...], _Bucket] = {}

    def run(self, output_names: list[str], feeds: Feeds) -> list[NDArray[Any]]:
        sizes = {self._axes[name]: len(array) for name, array in feeds.items() if name in self._axes}
        padded = {name: _padded(feeds[name]) if name in self._axes else feeds[name] for name in sorted(feeds)}
        outputs = _DEVICE_THREAD.submit(self._run_padded, padded).result()
        return [
            outputs[name][: sizes[self._axes[name]]] if name in self._axes else outputs[name]
            for name in output_names
        ]

    def _run_padded(self, feeds: Feeds) -> Feeds:
        shapes = tuple(array.shape for array in feeds.values())
        if shapes not in self._buckets:
            self._buckets[shapes] = self._bind(feeds)
        bucket = self._buckets[shapes]
        # The keys of the sampling masks are among these inputs, so a replay draws new masks.
        for name, array in feeds.items():
            bucket.inputs[name].update_inplace(np.ascontiguousarray(array))
        bucket.binding.synchronize_inputs()
        self._session.run_with_iobinding(bucket.binding, bucket.options)
        names = (value.name for value in self._session.get_outputs())
        # On the CPU these "copies" are views of the buffers that the next run overwrites.
        return dict(zip(names, map(np.array, bucket.binding.copy_outputs_to_cpu()), strict=True))

    def _bind(self, feeds: Feeds) -> _Bucket:
        bucket = _Bucket({}, self._session.io_binding(), self._run_options(len(self._buckets)))
        for name, array in feeds.items():
            bucket.inputs[name] = self._buffer_like(array)
            bucket.binding.bind_ortvalue_input(name, bucket.inputs[name])
        examples = self._session.run(None, feeds, self._run_options(-1))  # -1: not captured
        for value, example in zip(self._session.get_outputs(), examples, strict=True):
            bucket.binding.bind_ortvalue_output(value.name, self._buffer_like(example))
        return bucket

    def _buffer_like(self, array: NDArray[Any]) -> Any:
        allocate = self._onnxruntime.OrtValue.ortvalue_from_shape_and_type
        return allocate(array.shape, array.dtype.type, self._device_name)

    def _run_options(self, graph_id: int) -> Any:
        options = self._onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        return options


def _padded(array: NDArray[Any]) -> NDArray[Any]:
    """Repeats the last row, which unlike zeros is valid whatever the input means."""
    size = 1 << (len(array) - 1).bit_length()
    return array if size == len(array) else array.take(np.arange(size), axis=0, mode="clip")
