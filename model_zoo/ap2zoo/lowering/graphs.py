"""A network's ONNX graphs. Each is recorded by running the network's own rules on symbols."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import onnx
import torch
from torch import Tensor

from ap2serve.bundle.graphs import CHECK_INPUT_VARIANCE, STEM, graph_for
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.methods import Method
from ap2zoo.ir.anatomy import noisy_nodes, stem_outputs
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_plain
from ap2zoo.ir.storage import WEIGHT_PREFIX
from ap2zoo.ir.symbols import Recorder
from ap2zoo.moments.base import Moments

INPUT_NOISE_SITE = 1 << 20  # beyond any node's position

_Tensors = TypeVar("_Tensors", bound=NamedTuple)


class Scope:
    """Where a pass gets a request's settings and its fitted tensors. This one runs the stored checks in torch."""

    def setting(self, name: str) -> Tensor:
        return torch.tensor([{"temperature": 1.0, "input_variance": CHECK_INPUT_VARIANCE}[name]])

    def stored(self, prefix: str, tensors: _Tensors) -> _Tensors:
        return tensors


class _RecordedScope(Scope):
    """Settings become the graph's inputs, and fitted tensors go into the shared weights file."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def setting(self, name: str) -> Tensor:
        return self._recorder.input(name, [1])

    def stored(self, prefix: str, tensors: _Tensors) -> _Tensors:
        present = {role: value for role, value in tensors._asdict().items() if value is not None}
        return tensors._replace(
            **{role: self._recorder.store(f"{prefix}/{role}", value) for role, value in present.items()}
        )


Pass = Callable[[Network, Tensor, Scope], Mapping[str, Tensor]]  # from the inputs to named outputs


def noisy_input(inputs: Tensor, input_variance: Tensor, preprocessing: Preprocessing) -> Moments:
    """`input_variance` is on the pixels' scale of 0 to 1, and the inputs are already divided by `std`."""
    return Moments(inputs, torch.zeros_like(inputs) + input_variance * pixel_precision(preprocessing))


def pixel_precision(preprocessing: Preprocessing) -> Tensor:
    return torch.tensor(preprocessing.std).square().reciprocal()[:, None, None]


class KeyedSampler:
    """Noise as a function of each row's key, so that it repeats exactly in any batch."""

    def __init__(self, recorder: Recorder, keys: Tensor) -> None:
        self._recorder, self._keys = recorder, keys

    def dropout(self, x: Tensor, rate: float, mask_shape: Sequence[int], site: int) -> Tensor:
        if tuple(mask_shape) == x.shape[1:]:
            return self._draw("SampleDropout", x, rate=float(rate), site=site)
        return x * self._draw("SampleDropout", self._ones(mask_shape), rate=float(rate), site=site)

    def normal(self, like: Tensor, site: int, shape: Sequence[int] | None = None) -> Tensor:
        whole = shape is None or tuple(shape) == like.shape[1:]
        return self._draw("SampleNormal", like if whole else self._ones(shape or ()), site=site)

    def _ones(self, shape: Sequence[int]) -> Tensor:
        recorder = self._recorder
        sizes = recorder.op("Concat", recorder.op("Shape", self._keys), list(shape), axis=0)
        return recorder.symbol(recorder.op("Expand", 1, sizes), torch.ones(1, *shape))

    def _draw(self, op_type: str, x: Tensor, **attributes: Any) -> Tensor:
        label = self._recorder.custom(op_type, [x, self._keys], **attributes)[0]
        return self._recorder.symbol(label, torch.zeros(x.shape))


class Graphs:
    """Builds graphs of one network. `stored` gathers the tensors that belong in the shared weights file."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.stored: dict[str, Tensor] = {}

    def one_pass(self, name: str, run: Pass) -> onnx.ModelProto:
        recorder, network = self._start()
        outputs = run(network, self._images(recorder), _RecordedScope(recorder))
        return self._finish(recorder, name, dict(outputs))

    def mc_stem(self) -> onnx.ModelProto:
        recorder, network = self._start()
        values = run_plain(network, {INPUT: self._images(recorder)})
        outputs = {f"stem_{index}": values[name] for index, name in enumerate(stem_outputs(network))}
        return self._finish(recorder, STEM, outputs)

    def mc(self) -> onnx.ModelProto:
        """Sample i takes the stem's outputs for the image `rows[i]`, and its noise from `keys[i]`."""
        recorder, network = self._start()
        rows, sampler = self._sampling_inputs(recorder)
        known = {
            name: recorder.input(f"stem_{index}", ["images", *network.shape_of(name)]).index_select(0, rows)
            for index, name in enumerate(stem_outputs(network))
        }
        logits = run_plain(network, known, sampler, only=noisy_nodes(network))[network.output.name]
        return self._finish(recorder, graph_for(Method.MC).name, {"logits": logits}, "samples")

    def mc_noise(self, precision: Tensor) -> onnx.ModelProto:
        """`precision` takes a request's `input_variance` to the scale of the network's input."""
        recorder, network = self._start()
        rows, sampler = self._sampling_inputs(recorder)
        clean = self._images(recorder).index_select(0, rows)
        std = (recorder.input("input_variance", [1]) * precision).sqrt()
        inputs = clean + sampler.normal(clean, INPUT_NOISE_SITE) * std
        logits = run_plain(network, {INPUT: inputs}, sampler)[network.output.name]
        return self._finish(
            recorder, graph_for(Method.MC, input_noise=True).name, {"logits": logits}, "samples"
        )

    def _start(self) -> tuple[Recorder, Network]:
        recorder = Recorder()
        weights = {
            key: recorder.store(WEIGHT_PREFIX + key, value) for key, value in self._network.weights.items()
        }
        return recorder, replace(self._network, weights=dict(weights))

    def _images(self, recorder: Recorder) -> Tensor:
        return recorder.input(INPUT, ["images", *self._network.input_shape])

    def _sampling_inputs(self, recorder: Recorder) -> tuple[Tensor, KeyedSampler]:
        rows = recorder.input("rows", ["samples"], torch.int64)
        return rows, KeyedSampler(recorder, recorder.input("keys", ["samples"], torch.int64))

    def _finish(
        self, recorder: Recorder, name: str, outputs: dict[str, Tensor], batch: str = "images"
    ) -> onnx.ModelProto:
        model = recorder.finish(name, outputs, batch)
        self.stored |= recorder.stored
        return model
