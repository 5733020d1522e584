"""How close a method comes to sampling, told as the number of samples that would come as close."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from ap2serve.methods import Method
from ap2serve.promises.scores import Floats, Scores
from ap2serve.tasks.image_task import ImageTask
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation.scoring import ImageRuntime, score_together

_LADDER = (3, 10, 30, 100, 300)
_TINY = 1e-30


@dataclass(frozen=True)
class Distance:
    error: float
    samples: float  # that would be as close
    bound: str = ""  # ">" or "<" where the error lies outside the sample counts that were tried

    def __str__(self) -> str:
        return f"{self.error:.3g} ({self.bound}{self.samples:.0f} samples)"


def errors(
    scores: Scores, reference: Scores, outcomes: Callable[[Floats], Floats] = np.asarray
) -> dict[str, float]:
    """Mean KL(reference ‖ scores); then Σ|x − x*| / Σx* of the standard deviations and the mutual information."""
    truth, estimate = outcomes(reference.probabilities).astype(np.float64), outcomes(scores.probabilities)
    found = {"kl": float((truth * np.log((truth + _TINY) / (estimate + _TINY))).sum(1).mean())}
    if scores.variances is not None and reference.variances is not None:
        found["std"] = _relative(np.sqrt(scores.variances), np.sqrt(reference.variances))
    if scores.mutual_information is not None and reference.mutual_information is not None:
        found["mutual_information"] = _relative(scores.mutual_information, reference.mutual_information)
    return found


def _relative(found: Floats, truth: Floats) -> float:
    return float(np.abs(found - truth).sum() / (truth.sum() + _TINY))


def equivalent_samples(error: float, counts: Sequence[int], errors_of_counts: Sequence[float]) -> Distance:
    """Interpolates between measured sample counts on logarithmic axes, and never extrapolates."""
    falling = np.minimum.accumulate(np.maximum(errors_of_counts, _TINY))
    samples = np.exp(np.interp(-np.log(max(error, _TINY)), -np.log(falling), np.log(counts)))
    return Distance(error, float(samples), "<" if error > falling[0] else ">" if error < falling[-1] else "")


class Yardstick:
    """A reference of many samples, and how far independent runs of fewer samples fall from it."""

    def __init__(
        self, runtime: ImageRuntime, data: Pixels, samples: int = 1000, input_variance: float = 0.0
    ) -> None:
        self._counts = [count for count in _LADDER if 3 * count <= samples]
        # Each run has a seed of its own, and none is 0, which calibration and the other tables use.
        seeds = {samples: 1} | {count: 1 + count for count in self._counts}
        options: dict[str, object] = {"calibration": "none", "input_variance": input_variance}
        runs = [(Method.sampling(count), options | {"seed": seed}) for count, seed in seeds.items()]
        self.reference, *rungs = score_together(runtime, data, runs)
        outcomes = cast(ImageTask, runtime.task).outcomes
        self._errors_of = partial(errors, reference=self.reference, outcomes=outcomes)
        self._errors = [self._errors_of(rung) for rung in rungs]

    def measure(self, scores: Scores) -> dict[str, Distance]:
        return {
            name: equivalent_samples(error, self._counts, [rung[name] for rung in self._errors])
            for name, error in self._errors_of(scores).items()
        }
