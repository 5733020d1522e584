"""The ONNX graphs of a bundle. Each is recorded by running the network's own rules on symbols."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import onnx
import torch
from torch import Tensor

from ap2serve.format.preprocessing import Preprocessing
from ap2zoo.calibration.fits import Match
from ap2zoo.calibration.head import Head, class_moments, head_inputs
from ap2zoo.calibration.novelty import Novelty, distance, novelty_features
from ap2zoo.ir.anatomy import noisy_nodes, stem_outputs
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import Tuning, run_moments, run_plain
from ap2zoo.ir.storage import WEIGHT_PREFIX
from ap2zoo.ir.symbols import Recorder
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments

INPUT_NOISE_SITE = 1 << 20  # beyond any node's position

_Tensors = TypeVar("_Tensors", Head, Novelty, Correction)


def ap1_outputs(network: Network, inputs: Tensor, temperature: Tensor) -> dict[str, Tensor]:
    logits = run_plain(network, {INPUT: inputs})[network.output.name] / temperature
    log_probabilities = logits.log_softmax(1)
    probabilities = log_probabilities.exp()
    entropy = (probabilities * log_probabilities).sum(1).abs()
    return {"probabilities": probabilities, "logit_means": logits, "entropy": entropy}


def ap2_outputs(
    network: Network, x: Moments, temperature: Tensor, match: Match, novelty: Novelty | None = None
) -> dict[str, Tensor]:
    values = run_moments(network, {INPUT: x}, match.tuning)
    outputs = class_moments(head_inputs(network, values), match.head, temperature)
    if novelty is not None:
        outputs["distance"] = distance(novelty_features(network, values), novelty)
    return outputs


def noisy_input(inputs: Tensor, input_variance: Tensor, preprocessing: Preprocessing) -> Moments:
    """`input_variance` is on the pixels' scale of 0 to 1, and the inputs are already divided by `std`."""
    return Moments(inputs, torch.zeros_like(inputs) + input_variance * _precision(preprocessing))


def _precision(preprocessing: Preprocessing) -> Tensor:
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

    def __init__(self, network: Network, preprocessing: Preprocessing) -> None:
        self._network, self._preprocessing = network, preprocessing
        self.stored: dict[str, Tensor] = {}

    def ap1(self) -> onnx.ModelProto:
        recorder, network = self._start()
        outputs = ap1_outputs(network, self._images(recorder), recorder.input("temperature", [1]))
        return self._finish(recorder, "ap1", outputs)

    def ap2(self, name: str, match: Match, novelty: Novelty | None = None) -> onnx.ModelProto:
        """A name with `noise` in it gives the graph an `input_variance`."""
        recorder, network = self._start()
        x, temperature = Moments(self._images(recorder)), recorder.input("temperature", [1])
        if "noise" in name:
            x = noisy_input(x.mean, recorder.input("input_variance", [1]), self._preprocessing)
        corrections = {
            node: _stored(recorder, f"{name}/{node}", correction)
            for node, correction in match.tuning.corrections.items()
        }
        head = match.head and _stored(recorder, f"{name}/head", match.head)
        match = Match(Tuning(corrections, match.tuning.factorised), head)
        novelty = novelty and _stored(recorder, "novelty", novelty)
        return self._finish(recorder, name, ap2_outputs(network, x, temperature, match, novelty))

    def mc_stem(self) -> onnx.ModelProto:
        recorder, network = self._start()
        values = run_plain(network, {INPUT: self._images(recorder)})
        outputs = {f"stem_{index}": values[name] for index, name in enumerate(stem_outputs(network))}
        return self._finish(recorder, "mc-stem", outputs)

    def mc(self) -> onnx.ModelProto:
        """Sample i takes the stem's outputs for the image `rows[i]`, and its noise from `keys[i]`."""
        recorder, network = self._start()
        rows, sampler = self._sampling_inputs(recorder)
        known = {
            name: recorder.input(f"stem_{index}", ["images", *network.shape_of(name)]).index_select(0, rows)
            for index, name in enumerate(stem_outputs(network))
        }
        logits = run_plain(network, known, sampler, only=noisy_nodes(network))[network.output.name]
        return self._finish(recorder, "mc", {"logits": logits}, "samples")

    def mc_noise(self) -> onnx.ModelProto:
        recorder, network = self._start()
        rows, sampler = self._sampling_inputs(recorder)
        clean = self._images(recorder).index_select(0, rows)
        std = (recorder.input("input_variance", [1]) * _precision(self._preprocessing)).sqrt()
        inputs = clean + sampler.normal(clean, INPUT_NOISE_SITE) * std
        logits = run_plain(network, {INPUT: inputs}, sampler)[network.output.name]
        return self._finish(recorder, "mc-noise", {"logits": logits}, "samples")

    def probe(self, read: Callable[[Network, Tensor], Mapping[str, Tensor]]) -> onnx.ModelProto:
        """A graph for calibration's own use, of whatever `read` computes from the network and the images."""
        recorder, network = self._start()
        return recorder.finish("probe", dict(read(network, self._images(recorder))))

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


def _stored(recorder: Recorder, prefix: str, tensors: _Tensors) -> _Tensors:
    present = {role: value for role, value in tensors._asdict().items() if value is not None}
    return tensors._replace(
        **{role: recorder.store(f"{prefix}/{role}", value) for role, value in present.items()}
    )
