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
from ap2serve.bundle.image_manifest import Calibration, Capabilities, ImageManifest
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.images.png import as_png
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats, Scores
from ap2zoo.calibration.batches import in_batches
from ap2zoo.calibration.folds import features_of, unseen_logits
from ap2zoo.calibration.head import HeadInputs, head_inputs, pooled
from ap2zoo.calibration.matching import Match
from ap2zoo.calibration.novelty import Novelty, distance, novelty_features
from ap2zoo.data.images import Pixels
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import Tuning, run_moments, run_plain
from ap2zoo.lowering.graphs import Scope, noisy_input, pixel_precision
from ap2zoo.lowering.stem import Stem
from ap2zoo.moments.base import Moments
from ap2zoo.passes.noise import noise_kind
from ap2zoo.publish.draft import Draft
from ap2zoo.publish.task import Task

_LOGITS_AT_ONCE = 2048  # each has hundreds of points, which should stay in the cache


@dataclass(frozen=True)
class Classifier(Draft):
    checked_inputs = 2

    task: Task
    preprocessing: Preprocessing
    classes: Sequence[str]
    input_noise: bool = True
    training: Pixels | None = None  # if it was trained just now
    heads: Sequence[Network] = ()  # of the folds of `training`, which share its stem
    given_stem: Stem | None = None  # in another precision, or with photos that it has run already
    # What calibration fits:
    matches: Mapping[bool, Match] = field(default_factory=dict)  # by whether the input is noisy
    novelty: Mapping[Method, Novelty] = field(default_factory=dict)  # for ap1 and ap2, which may share one
    unseen_novelty: Mapping[Method, Floats] = field(
        default_factory=dict
    )  # of the fitting images, out of fold
    calibration: Calibration = field(default_factory=Calibration)

    @cached_property
    def stem(self) -> Stem:
        return self.given_stem or Stem(self.network)

    @property
    def has_own_noise(self) -> bool:
        return bool(anatomy.noise_sources(self.network))

    @property
    def graphs(self) -> list[Graph]:
        offered = {True: self.input_noise, False: self.has_own_noise}
        return [graph for graph in GRAPHS if graph.family == Method.AP1 or offered[graph.input_noise]]

    @property
    def matched_graphs(self) -> list[Graph]:
        return [graph for graph in self.graphs if graph.family == Method.AP2 and not graph.raw]

    @property
    def input_precision(self) -> Tensor:
        return pixel_precision(self.preprocessing)

    def outputs(self, graph: Graph, scope: Scope) -> dict[str, Tensor]:
        network, temperature = scope.network, scope.setting("temperature")
        only = None if graph.input_noise else anatomy.noisy_nodes(network)
        if graph.family == Method.AP1:
            plain = run_plain(network, scope.stem(), only=only)
            outputs = self.task.ap1_outputs(plain[network.output.name] / temperature)
            for name in anatomy.feature_maps(network)[-1:]:
                outputs["embedding"] = pooled(plain[name])
            return outputs | self._distance(graph, plain, scope)
        if graph.input_noise:
            known = {INPUT: noisy_input(scope.inputs, scope.setting("input_variance"), self.preprocessing)}
        else:
            known = {name: Moments(value) for name, value in scope.stem().items()}
        match = Match() if graph.raw else self.matches.get(graph.input_noise, Match())
        corrections = {
            node: scope.stored(f"{graph.name}/{node}", correction)
            for node, correction in match.tuning.corrections.items()
        }
        head = match.head and scope.stored(f"{graph.name}/head", match.head)
        values = run_moments(network, known, Tuning(corrections, match.tuning.factorised), only=only)
        outputs = self.task.ap2_outputs(head_inputs(network, values), head, temperature)
        means = {name: moments.mean for name, moments in values.items()}
        return outputs | self._distance(graph, means, scope)

    def stem_values(self, data: Pixels, rows: slice) -> dict[str, Tensor]:
        return self.stem.values(self.stem.feeds(self.preprocessing.normalise(data.values[rows])))

    def unseen_logits(self, data: Pixels) -> Moments | None:
        """Of photos that the head was trained on, by the heads of their folds. None for any others."""
        if not self.heads or data.folds is None:
            return None
        features = features_of(self.network, self.stem, self.preprocessing, data)
        return unseen_logits(self.heads, features, torch.from_numpy(data.folds))

    def unseen_scores(self, logits: Moments, method: Method) -> Scores:
        """What a request would get for those, but for novelty. Such a match reads no features."""
        temperature, head = torch.tensor(self.calibration.temperatures[method]), self.matches[False].head
        assert head, "the match is fitted"

        def outputs(rows: slice) -> dict[str, Tensor]:
            mean, variance = logits.mean[rows], logits.variance_or_zero()[rows]
            if method == Method.AP1:
                return self.task.ap1_outputs(mean / temperature)
            inputs = HeadInputs(mean, variance, head.feature_centre.expand(len(mean), -1))
            return self.task.ap2_outputs(inputs, head, temperature)

        size = max(_LOGITS_AT_ONCE // len(self.classes), 1)
        found = in_batches(outputs, len(logits.mean), "Scoring the folds", size)
        return Scores(**{name: values.numpy() for name, values in found.items()})

    def _distance(self, graph: Graph, values: Mapping[str, Tensor], scope: Scope) -> dict[str, Tensor]:
        """The output that novelty is read from, which only the graphs `ap1` and `ap2` have."""
        if (fit := self.novelty.get(Method(graph.name))) is None:
            return {}
        prefix = "novelty" if fit is self.novelty[Method.AP2] else f"{graph.name}/novelty"
        absolute = scope.stored(f"{prefix}/absolute", fit.absolute)
        fit = fit._replace(absolute=absolute, relative=scope.stored(f"{prefix}/relative", fit.relative))
        return {"distance": distance(novelty_features(scope.network, values), fit)}

    def manifest(self, **shared: Any) -> ImageManifest:
        return ImageManifest(
            task=self.task.name,
            classes=list(self.classes),
            preprocessing=self.preprocessing,
            noise=noise_kind(self.network),
            capabilities=Capabilities(
                dropout=self.has_own_noise,
                input_noise=self.input_noise,
                novelty=bool(self.novelty),
                embedding=bool(anatomy.feature_maps(self.network)),
            ),
            calibration=self.calibration,
            factorised={
                graph_for(Method.AP2, input_noise=noisy).name: sorted(match.tuning.factorised)
                for noisy, match in self.matches.items()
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
