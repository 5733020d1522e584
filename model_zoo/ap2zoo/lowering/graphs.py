"""A network's ONNX graphs. Each is recorded by running the network's own rules on symbols."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import onnx
import torch
from onnx.helper import make_graph
from torch import Tensor

from ap2serve.bundle.graphs import CHECK_INPUT_VARIANCE, graph_for
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.bundle.stem import starting_from
from ap2serve.methods import Method
from ap2zoo.ir.anatomy import noisy_nodes
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_plain
from ap2zoo.ir.symbols import Recorder
from ap2zoo.lowering.stem import Stem, recording, stem_values
from ap2zoo.moments.base import Moments

INPUT_NOISE_SITE = 1 << 20  # beyond any node's position

_Tensors = TypeVar("_Tensors", bound=NamedTuple)


class Scope:
    """Where a pass gets its values, a request's settings and its fitted tensors. This one runs in torch."""

    def __init__(self, network: Network, inputs: Tensor, stem: Stem) -> None:
        self.network, self.inputs, self._stem = network, inputs, stem

    def stem(self) -> dict[str, Tensor]:
        """A lower precision has no form in torch. Calibration has compared it with float32."""
        if self._stem.precision == "float32":
            return stem_values(self.network, self.inputs)
        return self._stem.values(self._stem.feeds(self.inputs.numpy()))

    def setting(self, name: str) -> Tensor:
        return torch.tensor([{"temperature": 1.0, "input_variance": CHECK_INPUT_VARIANCE}[name]])

    def stored(self, prefix: str, tensors: _Tensors) -> _Tensors:
        return tensors


class _RecordedScope(Scope):
    """The stem's outputs and the settings become the graph's inputs, and fitted tensors go into the weights file."""

    def __init__(self, network: Network, stem: Stem) -> None:
        self.recorder, self.network = recording(network)
        self._stem = stem

    @cached_property
    def inputs(self) -> Tensor:  # type: ignore[override]
        return self.recorder.input(INPUT, ["images", *self.network.input_shape])

    def stem(self) -> dict[str, Tensor]:
        outputs = zip(self._stem.shapes.items(), self._stem.output_names, strict=True)
        return {name: self.recorder.input(label, ["images", *shape]) for (name, shape), label in outputs}

    def setting(self, name: str) -> Tensor:
        return self.recorder.input(name, [1])

    def stored(self, prefix: str, tensors: _Tensors) -> _Tensors:
        present = {role: value for role, value in tensors._asdict().items() if value is not None}
        return tensors._replace(
            **{role: self.recorder.store(f"{prefix}/{role}", value) for role, value in present.items()}
        )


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

    def __init__(self, network: Network, stem: Stem) -> None:
        self._network, self._stem = network, stem
        self.stored = dict(stem.stored)

    def one_pass(self, name: str, run: Callable[[Scope], Mapping[str, Tensor]]) -> onnx.ModelProto:
        """It takes the outputs of the stem if `run` asks for them."""
        scope = _RecordedScope(self._network, self._stem)
        return self._finish(scope, name, dict(run(scope)))

    def sampling(self, input_precision: Tensor | None = None) -> onnx.ModelProto:
        """Sample i starts from the image `rows[i]`, and takes its noise from `keys[i]`.

        With `input_precision`, which takes a request's `input_variance` to the input's scale, that is noisy too.
        """
        scope, only = _RecordedScope(self._network, self._stem), None
        rows, keys = (scope.recorder.input(name, ["samples"], torch.int64) for name in ("rows", "keys"))
        network, sampler = scope.network, KeyedSampler(scope.recorder, keys)
        if input_precision is None:
            known = {name: value.index_select(0, rows) for name, value in scope.stem().items()}
            only = noisy_nodes(network)
        else:
            clean = scope.inputs.index_select(0, rows)
            std = (scope.setting("input_variance") * input_precision).sqrt()
            known = {INPUT: clean + sampler.normal(clean, INPUT_NOISE_SITE) * std}
        logits = run_plain(network, known, sampler, only=only)[network.output.name]
        name = graph_for(Method.MC, input_noise=input_precision is not None).name
        return self._finish(scope, name, {"logits": logits}, "samples")

    def _finish(
        self, scope: _RecordedScope, name: str, outputs: dict[str, Tensor], batch: str = "images"
    ) -> onnx.ModelProto:
        model = scope.recorder.finish(name, outputs, batch)
        self.stored |= scope.recorder.stored
        return starting_from([], model)


def join(stem: onnx.ModelProto, model: onnx.ModelProto) -> None:
    """Makes the model begin with the stem, so that it runs alone."""
    graph, handed = model.graph, {value.name for value in stem.graph.output}
    inputs = [*stem.graph.input, *(value for value in graph.input if value.name not in handed)]
    if not handed.isdisjoint(value.name for value in graph.input):
        weights = {tensor.name: tensor for tensor in (*stem.graph.initializer, *graph.initializer)}.values()
        graph.CopyFrom(
            make_graph([*stem.graph.node, *graph.node], graph.name, inputs, graph.output, list(weights))
        )
        model.functions.extend([function for function in stem.functions if function not in model.functions])
        model.opset_import.extend([opset for opset in stem.opset_import if opset not in model.opset_import])
        starting_from([], model)
