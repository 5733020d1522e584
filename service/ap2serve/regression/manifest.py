"""The schema of a regression bundle's `manifest.json`. docs/bundles.md describes the format."""

from collections.abc import Sequence, Sized
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, JsonValue, PositiveInt, model_validator

from ap2serve.format.manifest import FORMAT_VERSION, FileName, Record
from ap2serve.scores import Floats

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Column(Record):
    """The network works on (value − mean) / std."""

    name: str = Field(min_length=1)
    mean: FiniteFloat = 0.0
    std: _Positive = 1.0


def means_and_stds(columns: Sequence[Column]) -> tuple[Floats, Floats]:
    return np.array([column.mean for column in columns]), np.array([column.std for column in columns])


def standardise(values: Floats, columns: Sequence[Column]) -> NDArray[np.float32]:
    """Training and serving both go through here."""
    mean, std = means_and_stds(columns)
    with np.errstate(over="ignore"):
        return np.asarray((values - mean) / std, np.float32)


class Noise(Record):
    """What labels say about the variance: a value for each target, in the network's units."""

    dropout_scale: list[_NonNegative]
    inverse_tau: list[_Positive]

    def predictive_variance(self, dropout_variance: Floats) -> Floats:
        """Var(y*) = s·Var(ŷ) + 1/τ. With s = 1 it is Gal and Ghahramani's formula."""
        return np.asarray(dropout_variance * self.dropout_scale + self.inverse_tau)


class RegressionCalibration(Record):
    variance_match: list[_Positive]  # for each target, sampling's variance over AP2's
    noise: Noise
    conformal_scores: dict[str, list[list[_NonNegative]]]  # by method, then by target; ascending


class RegressionManifest(Record):
    format_version: int = FORMAT_VERSION
    task: Literal["regression"] = "regression"
    name: str = Field(min_length=1)
    version: PositiveInt
    inputs: list[Column] = Field(min_length=1)
    targets: list[Column] = Field(min_length=1)
    calibration: RegressionCalibration
    largest_activation: PositiveInt
    quality: dict[str, JsonValue] = Field(default_factory=dict)
    provenance: dict[str, JsonValue] = Field(default_factory=dict)
    checksums: dict[FileName, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = [column.name for column in (*self.inputs, *self.targets)]
        if len(set(names)) < len(names):
            raise ValueError("each column needs a name of its own")
        fitted, noise = self.calibration, self.calibration.noise
        lists: tuple[Sized, ...] = (
            fitted.variance_match,
            noise.dropout_scale,
            noise.inverse_tau,
            *fitted.conformal_scores.values(),
        )
        if any(len(values) != len(self.targets) for values in lists):
            raise ValueError("the calibration needs one entry for each target")
        if any(len(set(map(len, scores))) > 1 for scores in fitted.conformal_scores.values()):
            raise ValueError("each target needs the same number of conformal scores")
        return self
