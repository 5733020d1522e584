"""Accept or review: the rule that calibration certified. docs/decisions.md explains the guarantee."""

import math
from bisect import bisect_right
from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from ap2serve.promises.binomial import poisson_bound
from ap2serve.promises.conformal import class_scores
from ap2serve.promises.doubts import DOUBTS
from ap2serve.promises.scores import UNFAMILIAR_ABOVE, Floats, Scores
from ap2serve.records import Record

ACCEPT, REVIEW = "accept", "review"
MOST_CALIBRATION_IMAGES = 20_000

USUAL_RATES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)

_GROWTHS = 1.05 ** np.arange(1, 300)


class Trial(NamedTuple):
    """A familiar held-out item. The last four fields are its `leaders`."""

    step: NonNegativeInt  # of the first threshold that accepts it
    wrong: bool
    label: NonNegativeInt
    rival: NonNegativeInt
    rival_score: Annotated[float, Field(ge=0, le=1)]
    third_score: Annotated[float, Field(ge=0, le=1)]


def leaders(probabilities: Floats) -> Floats:
    """(images, 4): the two likeliest classes, and the conformal scores of the second and the third."""
    scores = np.pad(class_scores(probabilities), ((0, 0), (0, 1)), constant_values=1)  # there may be no third
    order = scores.argsort(axis=1, kind="stable")[:, :3]
    return np.hstack([order[:, :2], np.take_along_axis(scores, order[:, 1:], 1).round(7)])


class DecisionRule(Record):
    """The lists have an entry for each threshold on the score, strictest first."""

    score: str
    thresholds: list[FiniteFloat] = Field(min_length=1)
    max_errors: list[Annotated[float, Field(gt=0, le=1)]]  # the lowest rate for which each is certified
    accepted: list[NonNegativeInt]  # held-out images
    errors: list[NonNegativeInt]  # among those
    images: PositiveInt  # that calibration had, in both parts
    trials: list[Trial] | None = None  # by step; they certify `max_error` together with `max_miss`

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.score not in DOUBTS:
            raise ValueError(f"the score must be one of {', '.join(DOUBTS)}")
        lists = (self.thresholds, self.max_errors, self.accepted, self.errors)
        if any(len(values) != len(self.thresholds) or values != sorted(values) for values in lists):
            raise ValueError("the lists must ascend, and have an entry for each threshold")
        if (steps := [trial.step for trial in self.trials or ()]) != sorted(steps):
            raise ValueError("the trials must be in the order of their steps")
        return self

    @property
    def lowest_max_error(self) -> float:
        return self.max_errors[0]

    def threshold(self, max_error: float) -> float | None:
        """The loosest that is certified for this rate."""
        certified = bisect_right(self.max_errors, max_error)
        return self.thresholds[certified - 1] if certified else None

    def accepts(self, scores: Scores, max_error: float) -> NDArray[np.bool_]:
        """Accepts nothing at a rate that is not certified, or where a number is missing."""
        limit, doubts = self.threshold(max_error), DOUBTS[self.score](scores)
        if limit is None or doubts is None or scores.novelty is None:
            return np.zeros(len(scores.probabilities), bool)
        return (doubts <= limit) & (scores.novelty <= UNFAMILIAR_ABOVE)

    def shortfall(self, max_error: float) -> str:
        """What it would take to certify a rate below the lowest."""
        accepted, errors = self.accepted[0], self.errors[0]
        had = f"Its {self.images:,} calibration images certify"
        lowest = f"{had} {self.lowest_max_error:g} at the lowest" if errors < accepted else f"{had} no rate"
        if needed := self.images_for(max_error, errors):
            advice = f"It would take about {needed:,}, if the surest answers stay as good"
        else:
            needed = self.images_for(max_error, 0)
            advice = f"It missed {errors:,} of its {accepted:,} surest answers, so it may take a better model"
            advice += (
                f", and at least {needed:,} calibration images" if needed and needed > self.images else ""
            )
        if needed and needed > MOST_CALIBRATION_IMAGES:
            advice += f", but calibration uses at most {MOST_CALIBRATION_IMAGES:,}"
        return f"{lowest}. {advice}"

    def images_for(self, max_error: float, errors: int) -> int | None:
        """Grows the counts of the strictest threshold until their bound is low enough."""
        enough = poisson_bound(_GROWTHS * errors) <= max_error * _GROWTHS * max(self.accepted[0], 1)
        return rounded_up(_GROWTHS[enough.argmax()] * self.images) if enough.any() else None


def rounded_up(forecast: float) -> int:
    """To two digits, so that it does not look exact."""
    unit = 10 ** max(len(str(math.ceil(forecast))) - 2, 0)
    return int(math.ceil(forecast / unit) * unit)
