"""What all tasks that give classes to images share. None of it assumes a softmax."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ap2serve.bundle.files import SAMPLE_PREFIX, Bundle
from ap2serve.bundle.graphs import GRAPHS, Graph
from ap2serve.bundle.image_manifest import Capabilities, ImageManifest
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.images.png import as_png
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE
from ap2serve.promises.scores import Floats, Scores
from ap2zoo.calibration.fits import Fits, Match
from ap2zoo.calibration.head import Head, HeadInputs, head_inputs, pooled
from ap2zoo.calibration.kept import read_matches
from ap2zoo.calibration.novelty import distance, novelty_features
from ap2zoo.calibration.parts import Parts, calibration_parts
from ap2zoo.calibration.pipeline import calibrate
from ap2zoo.calibration.posterior import with_posterior, without_posterior
from ap2zoo.calibration.stages import Stage
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import Fingerprints
from ap2zoo.data.images import Pixels
from ap2zoo.data.items import described, one_of_each
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import open_data
from ap2zoo.errors import ModelError
from ap2zoo.evaluation.class_order import check_class_order
from ap2zoo.evaluation.comparison import Request, Variant, add_corruptions, add_distances, compare
from ap2zoo.evaluation.scoring import ImageRuntime
from ap2zoo.evaluation.tables import Measures, Table, tables
from ap2zoo.evaluation.unlabelled import unlabelled_report
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import Tuning, run_moments, run_plain
from ap2zoo.ir.storage import read_network
from ap2zoo.likelihood import Likelihood
from ap2zoo.lowering.graphs import Scope, noisy_input, pixel_precision
from ap2zoo.moments.base import Moments
from ap2zoo.passes.noise import noise_kind
from ap2zoo.publish import findings
from ap2zoo.publish.assembly import VERIFIED_INPUTS, verified
from ap2zoo.publish.origins import read_trained_on, with_trained_on, without_paths
from ap2zoo.publish.reference import verify_kept
from ap2zoo.publish.task import Arrays, Settings, Task, recalibrated
from ap2zoo.publish.writing import check_writable, write_bundle

log = logging.getLogger(__name__)

USUAL_VARIANTS = (
    Variant(Method.AP1, "none"),
    Variant(Method.AP1),
    Variant(Method.AP2, "none"),
    Variant(Method.AP2),
    Variant(Method.sampling(100)),
)


@dataclass(frozen=True)
class ImageTask(Task):
    likelihood: ClassVar[Likelihood]
    stages: ClassVar[Sequence[Stage]]  # those of calibration that need labels, in order
    measures: ClassVar[Measures]  # the columns of `ap2 evaluate`
    several_labels: ClassVar[bool] = False  # whether an image may have them, or none
    without_labels = staticmethod(unlabelled_report)  # `ap2 evaluate` on such images
    checked_inputs = 2

    preprocessing: Preprocessing
    classes: Sequence[str]
    input_noise: bool = True
    fits: Fits = field(default_factory=Fits)
    trained_on: Fingerprints | None = None  # unknown for a model that was trained elsewhere

    @abstractmethod
    def ap1_outputs(self, logits: Tensor) -> dict[str, Tensor]:
        """Under the names that replies give them. The logits are already divided by the temperature."""

    @abstractmethod
    def ap2_outputs(
        self, inputs: HeadInputs, head: Head | None, temperature: Tensor
    ) -> dict[str, Tensor]: ...

    @staticmethod
    @abstractmethod
    def quality(probabilities: Floats, labels: NDArray[Any]) -> dict[str, float]:
        """With `accuracy`, `nll` and `ece` among them."""

    @classmethod
    def further_quality(
        cls,
        runtime: ImageRuntime,
        variant: Variant,
        scores: Scores,
        labels: NDArray[Any],
        coverage: float | None,
    ) -> dict[str, Any]:
        """What only `ap2 evaluate` measures."""
        return {}

    @classmethod
    def opening(
        cls, runtime: ImageRuntime, data: Pixels, scores: Mapping[Variant, Scores], coverage: float | None
    ) -> tuple[dict[str, Any], list[Table]]:
        """What `ap2 evaluate` begins with: fields of the JSON, and the same as tables."""
        return {}, []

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

    def outputs(self, graph: Graph, network: Network, inputs: Tensor, scope: Scope) -> dict[str, Tensor]:
        temperature, x, match = scope.setting("temperature"), Moments(inputs), self.fits.own_noise
        if graph.family == Method.AP1:
            plain = run_plain(network, {INPUT: inputs})
            outputs = self.ap1_outputs(plain[network.output.name] / temperature)
            for name in anatomy.feature_maps(network)[-1:]:
                outputs["embedding"] = pooled(plain[name])
            return outputs | self._distance(graph, network, plain, scope)
        if graph.input_noise:
            x = noisy_input(inputs, scope.setting("input_variance"), self.preprocessing)
            match = self.fits.input_noise
        if graph.raw:
            match = Match()
        corrections = {
            node: scope.stored(f"{graph.name}/{node}", correction)
            for node, correction in match.tuning.corrections.items()
        }
        head = match.head and scope.stored(f"{graph.name}/head", match.head)
        values = run_moments(network, {INPUT: x}, Tuning(corrections, match.tuning.factorised))
        outputs = self.ap2_outputs(head_inputs(network, values), head, temperature)
        means = {name: moments.mean for name, moments in values.items()}
        return outputs | self._distance(graph, network, means, scope)

    def _distance(
        self, graph: Graph, network: Network, values: Mapping[str, Tensor], scope: Scope
    ) -> dict[str, Tensor]:
        """The output that novelty is read from, which only the graphs `ap1` and `ap2` have."""
        if (fit := self.fits.novelty.get(Method(graph.name))) is None:
            return {}
        prefix = "novelty" if fit is self.fits.novelty[Method.AP2] else f"{graph.name}/novelty"
        absolute = scope.stored(f"{prefix}/absolute", fit.absolute)
        fit = fit._replace(absolute=absolute, relative=scope.stored(f"{prefix}/relative", fit.relative))
        return {"distance": distance(novelty_features(network, values), fit)}

    def as_checked(self, graph: Graph, outputs: Arrays) -> Arrays:
        if "distance" in outputs:
            quantiles = self.fits.calibration.quantiles_for(graph.family)
            outputs["novelty"] = np.interp(
                outputs.pop("distance"), quantiles, np.linspace(0, 1, len(quantiles))
            )
        return outputs

    def manifest(self, **shared: Any) -> ImageManifest:
        novelty = bool(self.fits.novelty)
        return ImageManifest(
            classes=list(self.classes),
            preprocessing=self.preprocessing,
            noise=noise_kind(self.network),
            capabilities=Capabilities(
                dropout=self.has_own_noise,
                input_noise=self.input_noise,
                novelty=novelty,
                embedding=bool(anatomy.feature_maps(self.network)),
            ),
            calibration=self.fits.calibration,
            **shared,
        )

    def made_up_inputs(self, count: int, seed: int) -> NDArray[np.uint8]:
        return made_up_pictures(self.preprocessing, count, seed)

    def calibrated(self, parts: Parts, settings: Settings) -> "ImageTask":
        """A network with no noise of its own gets a posterior first, which a later calibration fits afresh."""
        options, network = dict(vars(settings)), self.network
        kept = self.fits if options.pop("keep_match") else None
        if not kept and not anatomy.noise_sources(plain := without_posterior(network)):
            network = with_posterior(plain, self.preprocessing, parts.fitting, self.likelihood, settings.seed)
        given = network, self.preprocessing, parts, self.likelihood, self.stages
        fits = calibrate(*given, input_noise=self.input_noise, kept=kept, **options)
        return replace(self, network=network, fits=fits)

    def publish(self, out: Path, parts: Parts | None, settings: Settings, test: Pixels | None = None) -> Path:
        """Calibrates, verifies, measures (on `test` if there is any) and writes the next version in `out`."""
        check_writable(out)
        task = replace(self, provenance={**without_paths(self.provenance), "calibration": vars(settings)})
        if parts is None:
            log.warning("With no calibration data, variances are too small and there are no sets or novelty.")
            bundle, quality = task._verified(out, None)[0], {}
        else:
            task = task.calibrated(parts, settings)
            log.info("Exporting, and checking the export against torch")
            bundle, runtime = task._verified(out, parts.fitting.values[:VERIFIED_INPUTS])
            cost = anatomy.cost(task.network, anatomy.noisy_nodes(task.network)) / min(settings.effort, 1)
            data, kind = parts.held_out, "held-out"
            if test is not None:
                data, kind = _trials(test), "test"
            quality = findings.measure(runtime, data, kind, cost, self.quality, parts.fitting)
            del runtime  # the cost is measured by another, and each holds the weights
        findings.report_cost(bundle)
        bundle = with_trained_on(bundle, self.trained_on)
        path = write_bundle(
            replace(bundle, manifest=bundle.manifest.model_copy(update={"quality": quality})), out
        )
        log.info("Wrote %s", path)
        return path

    def _verified(
        self, out: Path, pixels: NDArray[np.uint8] | None
    ) -> tuple[Bundle[ImageManifest], ImageRuntime]:
        """Some deep networks blow noise in the input up beyond float32's reach. They go without that option."""
        try:
            return verified(self, out, pixels)
        except ModelError:
            if not (self.input_noise and self.has_own_noise):
                raise
        without = verified(replace(self, input_noise=False), out, pixels)
        log.warning("Input noise is not offered: under it, this network's export does not reproduce torch.")
        return without

    @classmethod
    def reopened(cls, bundle: Bundle[ImageManifest], *, keep_match: bool = False) -> "ImageTask":
        """Ready to publish the bundle's next version."""
        manifest = bundle.manifest
        task = cls(
            read_network(bundle),
            manifest.preprocessing,
            manifest.classes,
            manifest.capabilities.input_noise,
            provenance=recalibrated(manifest),
            samples=bundle.samples(),
            trained_on=read_trained_on(bundle),
        )
        if keep_match:
            task = replace(task, fits=read_matches(bundle, task.network))
            verify_kept(bundle, task)
        return task

    @classmethod
    def recalibrate(
        cls, bundle: Bundle[ImageManifest], data: str, reading: DataOptions, out: Path, settings: Settings
    ) -> Path:
        manifest, task = bundle.manifest, cls.reopened(bundle, keep_match=settings.keep_match)
        opened = open_data(data, reading, multilabel=cls.several_labels)
        parts = calibration_parts(
            opened, manifest.preprocessing, manifest.classes, settings.seed, task.trained_on
        )
        return task.publish(out, parts, settings)

    @classmethod
    def evaluate(cls, runtime: ImageRuntime, data: str, reading: DataOptions, request: Request) -> str:
        from ap2zoo.evaluation.report import html_report, json_report  # only this needs matplotlib

        opened = open_data(data, reading, multilabel=cls.several_labels)
        manifest, images = runtime.manifest, _shuffled_images(opened, runtime, request.limit)
        if images.labels is None:
            return cls.without_labels(runtime, images, data, request)
        images = _trials(images)
        has_noise, labels = manifest.capabilities.dropout, np.asarray(images.labels)
        variants = request.variants or [v for v in USUAL_VARIANTS if has_noise or v.method == Method.AP1]

        def measure(variant: Variant, scores: Scores) -> dict[str, Any]:
            check_class_order(scores.probabilities, labels, manifest.classes)
            further = cls.further_quality(runtime, variant, scores, labels, request.coverage)
            return cls.quality(scores.probabilities, labels) | further

        comparison = compare(runtime, images, variants, measure)
        if request.reference_images and has_noise:
            sampled = images.take(slice(request.reference_images))
            add_distances(comparison, runtime, sampled, request.reference_samples)
        if request.corrupted_images and request.form != "table":
            corrupted = images.take(slice(request.corrupted_images))
            add_corruptions(comparison, runtime, corrupted, variants, cls.quality)
        name = f"{manifest.name}/{manifest.version}"
        coverage = (request.coverage or DEFAULT_COVERAGE) if "set_coverage" in cls.measures else None
        scores = {variant: comparison.scores[str(variant)] for variant in variants}
        fields, shown = cls.opening(runtime, images, scores, request.coverage)
        if request.form == "json":
            settings = {"data": data, "coverage": coverage, "reference_samples": request.reference_samples}
            return json_report({"model": name, **settings, **fields}, comparison)
        shown += tables(comparison, cls.measures, coverage, request.reference_samples)
        if request.form == "html":
            return html_report(f"{name} on {data}", comparison, shown)
        return "\n\n".join(map(str, shown))


def _shuffled_images(data: DataSet, runtime: ImageRuntime, limit: int | None) -> Pixels:
    """In random order, so that the first few are a fair sample."""
    images = data.for_evaluation()
    chosen = images.take(np.random.default_rng(0).permutation(len(images))[:limit])
    manifest = runtime.manifest
    return data.load_unseen(chosen, manifest.preprocessing, manifest.classes, read_trained_on(runtime.bundle))


def _trials(data: Pixels) -> Pixels:
    trials = one_of_each(data)
    if len(trials) < len(data):
        log.info("There are %s to measure on, and one photo of each item counts.", described(data))
    return trials


def made_up_pictures(preprocessing: Preprocessing, count: int, seed: int = 0) -> NDArray[np.uint8]:
    """Smooth and random."""
    coarse = np.random.default_rng(seed).integers(256, size=(count, 5, 5, 3), dtype=np.uint8)
    return np.stack([preprocessing.pixels(Image.fromarray(picture)) for picture in coarse])


def sample_pictures(data: Pixels, count: int) -> dict[str, bytes]:
    """PNG files of the first image of each of the first `count` classes, or combinations of them."""
    _, firsts = np.unique(np.asarray(data.labels), return_index=True, axis=0)
    chosen = data.values[firsts[:count]]
    return {f"{SAMPLE_PREFIX}{number}.png": as_png(pixels) for number, pixels in enumerate(chosen)}
