"""One class for each image, from a softmax, with a set of classes that holds the true one."""

import logging
import math
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.bundle.files import Bundle
from ap2serve.bundle.image_manifest import Calibration, ImageManifest
from ap2serve.inference.options import parse_options
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE, threshold
from ap2serve.promises.scores import Scores
from ap2serve.tasks.classification import Classification as Served
from ap2serve.tasks.classification import class_scores
from ap2zoo.calibration.accuracy import accuracy_estimate
from ap2zoo.calibration.decisions import decision_rules
from ap2zoo.calibration.head import Head, HeadInputs, amended, amendments_for
from ap2zoo.calibration.parts import ITEMS_FOR_SETS, Parts
from ap2zoo.calibration.stages import ONE_PASS_METHODS, Evidence, temperatures
from ap2zoo.data.class_matching import listed
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation import intervals, metrics
from ap2zoo.evaluation.advice import advise
from ap2zoo.evaluation.advice_tables import advice_tables
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.evaluation.scoring import ImageRuntime, score
from ap2zoo.evaluation.tables import Measures, Table
from ap2zoo.likelihood import Likelihood
from ap2zoo.moments.base import Moments, fused
from ap2zoo.moments.softmax import log_softmax, softmax_moments
from ap2zoo.passes.endings import ends_in_sigmoid
from ap2zoo.publish.task import Settings
from ap2zoo.tasks.image_task import ImageTask

log = logging.getLogger(__name__)

_TINY = 1e-12


class Softmax(Likelihood):
    """Labels are class indices."""

    name = "softmax"

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def log_outcomes(self, logits: Moments, paper: bool = False) -> Tensor:
        return log_softmax(logits, paper=paper)

    def loss(self, logits: Moments, labels: Tensor, weights: Tensor | None) -> Tensor:
        return F.nll_loss(log_softmax(logits), labels, weights, reduction="sum") / len(labels)

    def balancing(self, labels: NDArray[Any], classes: int) -> NDArray[np.float32]:
        """Weights that average 1 over the images, and give each class the same total."""
        return np.asarray(
            len(labels) / (classes * np.bincount(labels, minlength=classes).clip(1)), np.float32
        )

    def judged(self, logits: Moments, labels: Tensor) -> tuple[Tensor, Tensor]:
        logs = log_softmax(logits)
        return logs.argmax(1) == labels, F.nll_loss(logs, labels, reduction="none")

    def sampled_nll(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -logits.log_softmax(1)[torch.arange(len(labels)), labels].logsumexp(1)

    def divergence(self, truth: Tensor, found: Tensor) -> Tensor:
        return (truth * ((truth + _TINY) / (found + _TINY)).log()).sum(1)

    def curvature(self, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        return probabilities.sum(0).diag() - probabilities.T @ probabilities

    def margins(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """Each logit less that of the likeliest class."""
        return logits - logits[torch.arange(len(logits)), probabilities.argmax(1)][:, None]


SOFTMAX = Softmax()


def conformal_scores(evidence: Evidence, earlier: Calibration) -> dict[str, Any]:
    held_out, fitted, classes = evidence.held_out, {}, {}
    labels = held_out.labels.numpy()
    for method in ONE_PASS_METHODS:
        probabilities = held_out.probabilities(method, SOFTMAX, earlier.temperatures[method])
        scores = class_scores(probabilities.numpy())[np.arange(len(labels)), labels]
        scores = np.ceil(scores * 1e7) / 1e7  # up, so that rounding can only widen a set
        order = np.lexsort((labels, scores))
        fitted[method], classes[method] = scores[order].tolist(), labels[order].tolist()
    if threshold(fitted[Method.AP2], DEFAULT_COVERAGE) is None:
        log.warning(
            "%d held-out images are too few for prediction sets at the default coverage.", len(scores)
        )
    return {"conformal_scores": fitted, "conformal_classes": classes}


class Classification(ImageTask, name="classification"):
    likelihood = SOFTMAX
    stages = (temperatures, conformal_scores, decision_rules, accuracy_estimate)
    quality = staticmethod(metrics.quality)
    measures: ClassVar[Measures] = {
        "accuracy": ("accuracy", ".2%"),
        "nll": ("NLL", ".4f"),
        "brier": ("Brier", ".4f"),
        "ece": ("ECE", ".4f"),
        "risk_at_90": ("risk at 90%", ".2%"),
        "risk_at_80": ("risk at 80%", ".2%"),
        "set_coverage": ("set coverage", ".2%"),
        "set_size": ("set size", ".3f"),
    }

    @classmethod
    def reopened(cls, bundle: Bundle[ImageManifest], *, keep_match: bool = False) -> ImageTask:
        task = super().reopened(bundle, keep_match=keep_match)
        if ends_in_sigmoid(task.network):
            log.warning(
                "%s ends in a sigmoid whose outputs were taken for logits, so its probabilities are not the "
                "model's, and calibration cannot mend that. Export the model again, with --task multilabel.",
                bundle.manifest.name,
            )
        return task

    def calibrated(self, parts: Parts, settings: Settings) -> ImageTask:
        task = super().calibrated(parts, settings)
        if labels := task.fits.calibration.conformal_classes.get(Method.AP2):
            counts = np.bincount(labels, minlength=len(self.classes))
            needed = math.ceil(round(DEFAULT_COVERAGE / (1 - DEFAULT_COVERAGE), 9))
            if scarce := [name for name, count in zip(self.classes, counts, strict=True) if count < needed]:
                log.info(
                    "Only if you will use coverage_per_class: at %s it needs about %d calibration images of each "
                    "class. With so few, every prediction set will hold %s: they have under %d held-out images each.",
                    *(DEFAULT_COVERAGE, ITEMS_FOR_SETS, listed(scarce), needed),
                )
        return task

    def ap1_outputs(self, logits: Tensor) -> dict[str, Tensor]:
        log_probabilities = logits.log_softmax(1)
        probabilities = log_probabilities.exp()
        entropy = (probabilities * log_probabilities).sum(1).abs()
        return {"probabilities": probabilities, "logit_means": logits, "entropy": entropy}

    def ap2_outputs(self, inputs: HeadInputs, head: Head | None, temperature: Tensor) -> dict[str, Tensor]:
        fields = (
            "probabilities",
            "variances",
            "entropy",
            "mutual_information",
            "logit_means",
            "logit_variances",
        )
        values = _gaussian_softmax(inputs.mean, inputs.variance, *amendments_for(inputs, head), temperature)
        return dict(zip(fields, values, strict=True))

    @classmethod
    def further_quality(
        cls,
        runtime: ImageRuntime,
        variant: Variant,
        scores: Scores,
        labels: NDArray[Any],
        coverage: float | None,
    ) -> dict[str, Any]:
        risks, sets = metrics.risk_curve(scores.probabilities, labels), None
        if variant.is_conformal(runtime):
            options = parse_options([("coverage", coverage)])
            sets = cast(Served, runtime.task).sets(scores.probabilities, variant.method, options)
        covered = None if sets is None else sets[np.arange(len(labels)), labels]
        counts = {f"risk_at_{p}": round(p / 100 * len(risks)) for p in metrics.ANSWERED_PERCENT}
        return {
            "mean_risk": float(risks.mean()),
            **{key: float(risks[count - 1]) for key, count in counts.items()},
            "set_coverage": None if covered is None else float(covered.mean()),
            "set_size": None if sets is None else float(sets.sum(1).mean()),
            "intervals": {
                **intervals.of_quality(scores.probabilities, labels),
                **{key: intervals.wilson(float(risks[count - 1]), count) for key, count in counts.items()},
                "set_coverage": None if covered is None else intervals.share(covered),
                "set_size": None if sets is None else intervals.mean(sets.sum(1)),
            },
        }

    @classmethod
    def opening(
        cls, runtime: ImageRuntime, data: Pixels, scores: Mapping[Variant, Scores], coverage: float | None
    ) -> tuple[dict[str, Any], list[Table]]:
        """ap1 is always its baseline."""
        variant = min(scores, key=Variant.precedence)
        named = {str(one): found for one, found in scores.items()}
        named = {Method.AP1: named.get(Method.AP1) or score(runtime, data, Method.AP1)} | named
        advice = advise(cast(Served, runtime.task), data, variant, named, coverage)
        return {"advice": advice}, advice_tables(advice)


@fused("GaussianSoftmax")
def _gaussian_softmax(
    mean: Tensor, variance: Tensor, amendments: Tensor, basis: Tensor, points: Tensor, temperature: Tensor
) -> tuple[Tensor, ...]:
    mean, deviations = amended(mean, variance, amendments, basis, points)
    logit_variances = deviations.square().mean(2) / temperature.square()
    return *softmax_moments(mean, deviations, temperature), mean / temperature, logit_variances
