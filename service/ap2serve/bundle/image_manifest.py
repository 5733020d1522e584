"""The manifest of a model that gives classes to images."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ap2serve.bundle.manifest import Manifest
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.methods import Method
from ap2serve.promises.accuracy import AccuracyFit
from ap2serve.promises.decisions import DecisionRule
from ap2serve.records import Ascending, Family, Positive, Record, require_distinct

Guarantee = Literal["held-out", "cross-fitted"]


class Calibration(Record):
    """What was fitted outside the graphs. The keys are the method families `ap1`, `ap2` and `mc`."""

    temperatures: dict[Family, Positive] = Field(default_factory=dict)
    conformal_scores: dict[Family, Ascending] = Field(default_factory=dict)  # one for each image
    conformal_classes: dict[Family, list[NonNegativeInt]] = Field(default_factory=dict)  # of those images
    decisions: dict[Family, DecisionRule] = Field(default_factory=dict)
    guarantee: Guarantee = "held-out"  # how the items that certify those were kept apart from the fits
    # Of familiar images' distances, at evenly spaced levels.
    novelty_quantiles: Ascending = Field(default_factory=list)
    ap1_novelty_quantiles: Ascending = Field(default_factory=list)
    accuracy_estimate: AccuracyFit | None = None
    unnoticed_damage: list[str] = Field(default_factory=list)  # the kinds for which that was withheld
    images: dict[str, int] = Field(default_factory=dict)  # how many images each stage used

    @field_validator("conformal_scores")
    @classmethod
    def _are_from_0_to_1(cls, fitted: dict[str, list[float]]) -> dict[str, list[float]]:
        if any(scores and not 0 <= scores[0] <= scores[-1] <= 1 for scores in fitted.values()):
            raise ValueError("the scores must lie from 0 to 1")
        return fitted

    @model_validator(mode="after")
    def _promises_keep_their_temperature(self) -> Self:
        if lacking := sorted({*self.conformal_scores, *self.decisions} - self.temperatures.keys()):
            raise ValueError(
                f"the sets or decisions of {lacking[0]} were fitted at a temperature that is missing. "
                "Undo the edit"
            )
        return self

    def quantiles_for(self, method: str) -> list[float]:
        return self.ap1_novelty_quantiles if method == Method.AP1 else self.novelty_quantiles


class Capabilities(Record):
    dropout: bool  # the network has noise of its own, of any kind
    input_noise: bool
    novelty: bool
    embedding: bool = False


class ImageManifest(Manifest):
    task: str = "classification"
    classes: list[str] = Field(min_length=2)
    preprocessing: Preprocessing
    capabilities: Capabilities
    calibration: Calibration = Calibration()
    factorised: dict[str, list[str]] = Field(default_factory=dict)  # by graph, such convolutions of its match

    @field_validator("classes")
    @classmethod
    def _are_distinct(cls, classes: list[str]) -> list[str]:
        require_distinct(classes, "class")
        return classes

    @model_validator(mode="after")
    def _each_score_has_its_class(self) -> Self:
        scores = self.calibration.conformal_scores
        for method, labels in self.calibration.conformal_classes.items():
            if len(labels) != len(scores.get(method, ())) or max(labels, default=0) >= len(self.classes):
                raise ValueError("conformal_classes needs a class's index for each conformal score")
        return self

    @model_validator(mode="after")
    def _estimate_has_every_class(self) -> Self:
        if (fit := self.calibration.accuracy_estimate) and not fit.covers(len(self.classes)):
            raise ValueError(
                "the accuracy estimate needs an entry for every class in each list, and some images"
            )
        return self
