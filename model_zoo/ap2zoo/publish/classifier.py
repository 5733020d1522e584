"""A model that gives classes to images, on its way to a bundle. None of this assumes a softmax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ap2serve.bundle.files import SAMPLE_PREFIX
from ap2serve.bundle.graphs import GRAPHS, Graph, graph_for
from ap2serve.bundle.image_manifest import Capabilities, ImageManifest
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.images.png import as_png
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats
from ap2zoo.calibration.fits import Fits, Match
from ap2zoo.calibration.folds import FoldHeads
from ap2zoo.calibration.head import HeadInputs, head_inputs, pooled
from ap2zoo.calibration.novelty import distance, novelty_features
from ap2zoo.data.fingerprints import Fingerprints
from ap2zoo.data.images import Pixels
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import Tuning, run_moments, run_plain
from ap2zoo.lowering.graphs import Scope, noisy_input, pixel_precision
from ap2zoo.lowering.stem import Stem
from ap2zoo.moments.base import Moments
from ap2zoo.passes.noise import noise_kind
from ap2zoo.publish.draft import Arrays, Draft
from ap2zoo.publish.task import Task

_LOGITS_AT_ONCE = 2048  # each has hundreds of points, which should stay in the cache


@dataclass(frozen=True)
class Classifier(Draft):
    checked_inputs = 2

    task: Task
    preprocessing: Preprocessing
    classes: Sequence[str]
    input_noise: bool = True
    fits: Fits = field(default_factory=Fits)
    trained_on: Fingerprints | None = None  # unknown for a model that was trained elsewhere
    out_of_fold: Floats | None = None  # probabilities for each row of `trained_on`
    folds: FoldHeads | None = None

    @cached_property
    def stem(self) -> Stem:
        return self.fits.stem or Stem(self.network)

    @property
    def has_own_noise(self) -> bool:
        return bool(anatomy.noise_sources(self.network))

    @property
    def graphs(self) -> list[Graph]:
        offered = {True: self.input_noise, False: self.has_own_noise}
        return [graph for graph in GRAPHS if graph.family == Method.AP1 or offered[graph.input_noise]]

    @property
    def input_precision(self) -> Tensor:
        return pixel_precision(self.preprocessing)

    def outputs(self, graph: Graph, scope: Scope) -> dict[str, Tensor]:
        network, temperature, match = scope.network, scope.setting("temperature"), self.fits.own_noise
        only = None if graph.input_noise else anatomy.noisy_nodes(network)
        if graph.family == Method.AP1:
            plain = run_plain(network, scope.stem(), only=only)
            outputs = self.task.ap1_outputs(plain[network.output.name] / temperature)
            for name in anatomy.feature_maps(network)[-1:]:
                outputs["embedding"] = pooled(plain[name])
            return outputs | self._distance(graph, plain, scope)
        if graph.input_noise:
            known = {INPUT: noisy_input(scope.inputs, scope.setting("input_variance"), self.preprocessing)}
            match = self.fits.input_noise
        else:
            known = {name: Moments(value) for name, value in scope.stem().items()}
        if graph.raw:
            match = Match()
        corrections = {
            node: scope.stored(f"{graph.name}/{node}", correction)
            for node, correction in match.tuning.corrections.items()
        }
        head = match.head and scope.stored(f"{graph.name}/head", match.head)
        values = run_moments(network, known, Tuning(corrections, match.tuning.factorised), only=only)
        outputs = self.task.ap2_outputs(head_inputs(network, values), head, temperature)
        means = {name: moments.mean for name, moments in values.items()}
        return outputs | self._distance(graph, means, scope)

    def unseen_outputs(self, logits: Moments, method: Method) -> Arrays:
        """What a request would get for the logits of a fold's head. Such a match reads no features."""
        temperature, head = torch.tensor(self.fits.calibration.temperatures[method]), self.fits.own_noise.head
        assert head, "the match is fitted"
        # Filled in place: small results that are kept between large temporaries would pin those in the heap.
        outputs: Arrays = {}
        variances, size = logits.variance_or_zero(), max(_LOGITS_AT_ONCE // len(self.classes), 1)
        for start in range(0, len(variances), size):
            mean, variance = logits.mean[start : start + size], variances[start : start + size]
            inputs = HeadInputs(mean, variance, head.feature_centre.expand(len(mean), -1))
            batch = (
                self.task.ap1_outputs(mean / temperature)
                if method == Method.AP1
                else self.task.ap2_outputs(inputs, head, temperature)
            )
            for name, values in batch.items():
                if not start:
                    outputs[name] = np.empty((len(variances), *values.shape[1:]), np.float32)
                outputs[name][start : start + size] = values.numpy()
        return outputs

    def _distance(self, graph: Graph, values: Mapping[str, Tensor], scope: Scope) -> dict[str, Tensor]:
        """The output that novelty is read from, which only the graphs `ap1` and `ap2` have."""
        if (fit := self.fits.novelty.get(Method(graph.name))) is None:
            return {}
        prefix = "novelty" if fit is self.fits.novelty[Method.AP2] else f"{graph.name}/novelty"
        absolute = scope.stored(f"{prefix}/absolute", fit.absolute)
        fit = fit._replace(absolute=absolute, relative=scope.stored(f"{prefix}/relative", fit.relative))
        return {"distance": distance(novelty_features(scope.network, values), fit)}

    def as_checked(self, graph: Graph, outputs: Arrays) -> Arrays:
        if "distance" in outputs:
            quantiles = self.fits.calibration.quantiles_for(graph.family)
            outputs["novelty"] = np.interp(
                outputs.pop("distance"), quantiles, np.linspace(0, 1, len(quantiles))
            )
        return outputs

    def manifest(self, **shared: Any) -> ImageManifest:
        matches = {False: self.fits.own_noise, True: self.fits.input_noise}
        return ImageManifest(
            task=self.task.name,
            classes=list(self.classes),
            preprocessing=self.preprocessing,
            noise=noise_kind(self.network),
            capabilities=Capabilities(
                dropout=self.has_own_noise,
                input_noise=self.input_noise,
                novelty=bool(self.fits.novelty),
                embedding=bool(anatomy.feature_maps(self.network)),
            ),
            calibration=self.fits.calibration,
            factorised={
                graph_for(Method.AP2, input_noise=noisy).name: sorted(match.tuning.factorised)
                for noisy, match in matches.items()
            },
            **shared,
        )

    def made_up_inputs(self, count: int, seed: int) -> NDArray[np.uint8]:
        return made_up_pictures(self.preprocessing, count, seed)


def made_up_pictures(preprocessing: Preprocessing, count: int, seed: int = 0) -> NDArray[np.uint8]:
    """Smooth and random."""
    coarse = np.random.default_rng(seed).integers(256, size=(count, 5, 5, 3), dtype=np.uint8)
    return np.stack([preprocessing.pixels(Image.fromarray(picture)) for picture in coarse])


def sample_pictures(data: Pixels, count: int) -> dict[str, bytes]:
    """PNG files of the first image of each of the first `count` classes, or combinations of them."""
    _, firsts = np.unique(np.asarray(data.labels), return_index=True, axis=0)
    chosen = data.values[firsts[:count]]
    return {f"{SAMPLE_PREFIX}{number}.png": as_png(pixels) for number, pixels in enumerate(chosen)}
