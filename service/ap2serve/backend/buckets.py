"""Padding batches to a few sizes, since cuDNN plans anew for each shape and a CUDA graph replays only one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto

from ap2serve.backend.devices import GPU_BATCH_SIZE
from ap2serve.backend.ort import Feeds, Runner

KEPT_PLANS = 8  # for each convolution, by onnxruntime 1.32


class Buckets:
    """Pads each named first axis to a power of two, and cuts the outputs back.

    The rows, which are the outputs' first axis, come in `sizes` alone; more than the largest take several runs.
    A sampling graph has a second axis: the images that its rows draw on.
    """

    def __init__(self, runner: Runner, graph: GraphProto, max_rows: int) -> None:
        self._runner = runner
        shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.output)}
        axes = {name: dims[0].dim_param if dims else "" for name, dims in shapes.items()}
        self._padded = {value.name for value in graph.input if axes[value.name]}
        rows = {axes[value.name] for value in graph.output}
        self._by_row = {name for name in self._padded if {axes[name]} == rows}
        if self._padded and not self._by_row:
            raise ValueError("its outputs do not all begin with an axis of its inputs")
        self.sizes = (
            [1 << power for power in range(max_rows.bit_length())][-KEPT_PLANS:] if self._by_row else []
        )

    def run(self, output_names: list[str], feeds: Feeds) -> list[NDArray[Any]]:
        count = max((len(feeds[name]) for name in self._by_row), default=0)
        if not count:
            return self._runner.run(output_names, feeds)
        shared = {name: _padded(feeds[name], 1) for name in self._padded - self._by_row}
        parts = []
        for start in range(0, count, most := self.sizes[-1]):
            rows = {name: _padded(feeds[name][start : start + most], self.sizes[0]) for name in self._by_row}
            outputs = self._runner.run(output_names, feeds | shared | rows)
            parts.append([output[: count - start] for output in outputs])
        return (
            parts[0] if len(parts) == 1 else [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]
        )

    def stretched(self, feeds: Feeds, rows: int) -> Feeds:
        """The feeds repeated to this many rows, which draw on as many images as they can."""
        sizes = dict.fromkeys(self._padded, min(rows, GPU_BATCH_SIZE)) | dict.fromkeys(self._by_row, rows)
        return feeds | {name: _resized(feeds[name], size) for name, size in sizes.items()}


def _padded(array: NDArray[Any], least: int) -> NDArray[Any]:
    return _resized(array, max(1 << (len(array) - 1).bit_length(), least))


def _resized(array: NDArray[Any], size: int) -> NDArray[Any]:
    """Repeats the last row, which unlike zeros is valid whatever the input means."""
    return array if size == len(array) else array.take(np.arange(size), axis=0, mode="clip")
