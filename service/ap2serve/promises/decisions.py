"""Accept or review: the rule that calibration certified. docs/decisions.md explains the guarantee."""

import math
from bisect import bisect_right
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from ap2serve.promises.doubts import DOUBTS
from ap2serve.promises.scores import UNFAMILIAR_ABOVE, Scores
from ap2serve.records import Record

ACCEPT, REVIEW = "accept", "review"
MOST_CALIBRATION_IMAGES = 20_000

_NORMAL_95 = 1.645
_MOST_GROWTH_STEPS = 300


class DecisionRule(Record):
    """The lists have an entry for each threshold on the score, strictest first."""

    score: str
    thresholds: list[FiniteFloat] = Field(min_length=1)
    max_errors: list[Annotated[float, Field(gt=0, le=1)]]  # the lowest rate for which each is certified
    accepted: list[NonNegativeInt]  # held-out images
    errors: list[NonNegativeInt]  # among those
    images: PositiveInt  # that calibration had, in both parts

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.score not in DOUBTS:
            raise ValueError(f"the score must be one of {', '.join(DOUBTS)}")
        lists = (self.thresholds, self.max_errors, self.accepted, self.errors)
        if any(len(values) != len(self.thresholds) or values != sorted(values) for values in lists):
            raise ValueError("the lists must ascend, and have an entry for each threshold")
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
        if needed := self._images_for(max_error, errors):
            advice = f"It would take about {needed:,}, if the surest answers stay as good"
        else:
            needed = self._images_for(max_error, 0)
            advice = f"It missed {errors:,} of its {accepted:,} surest answers, so it may take a better model"
            advice += (
                f", and at least {needed:,} calibration images" if needed and needed > self.images else ""
            )
        if needed and needed > MOST_CALIBRATION_IMAGES:
            advice += f", but calibration uses at most {MOST_CALIBRATION_IMAGES:,}"
        return f"{lowest}. {advice}"

    def _images_for(self, max_error: float, errors: int) -> int | None:
        """Grows the counts until the Poisson bound, in Wilson and Hilferty's form, is low enough."""
        for step in range(1, _MOST_GROWTH_STEPS):
            growth = 1.05**step
            count = growth * errors + 1
            bound = count * (1 - 1 / (9 * count) + _NORMAL_95 / (3 * math.sqrt(count))) ** 3
            if bound <= max_error * growth * max(self.accepted[0], 1):
                images = math.ceil(growth * self.images)
                unit = 10 ** max(len(str(images)) - 2, 0)
                return int(math.ceil(images / unit) * unit)
        return None
