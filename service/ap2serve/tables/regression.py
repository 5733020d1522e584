"""Rows of a table in; for each target a mean, a variance and an interval out.

A row's conformal score is |y − mean| over the predicted deviation. `ap1` predicts no deviation, so its
intervals all have one width.
"""

from collections.abc import Iterable, Sized
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ap2serve.bundle.manifest import Manifest
from ap2serve.inference.options import Options
from ap2serve.inference.sampling import sample_means
from ap2serve.inference.task import Columns, Info, Signature, Task, refuse_overflow, tensors_of
from ap2serve.methods import Method
from ap2serve.promises.conformal import score_limits
from ap2serve.promises.scores import Floats
from ap2serve.records import Ascending, Positive, Record, require_distinct
from ap2serve.tables.columns import Column, made_up_codes, means_and_stds, standardise

_NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TargetNoise(Record):
    """What labels say about the variance: a value for each target, in the network's units."""

    dropout_scale: list[_NonNegative]
    inverse_tau: list[Positive]

    def predictive_variance(self, dropout_variance: Floats) -> Floats:
        """Var(y*) = s·Var(ŷ) + 1/τ. With s = 1 it is Gal and Ghahramani's formula."""
        return np.asarray(dropout_variance * self.dropout_scale + self.inverse_tau)


class RegressionCalibration(Record):
    variance_match: list[Positive]  # for each target, sampling's variance over AP2's
    noise: TargetNoise
    conformal_scores: dict[Method, list[Ascending]]  # by method, then by target


class RegressionManifest(Manifest):
    task: str = "regression"
    inputs: list[Column] = Field(min_length=1)
    targets: list[Column] = Field(min_length=1)
    calibration: RegressionCalibration

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        require_distinct((column.name for column in (*self.inputs, *self.targets)), "column")
        if any(target.categories or target.may_be_empty for target in self.targets):
            raise ValueError("a target is a number in every row")
        fitted, noise = self.calibration, self.calibration.noise
        lists: tuple[Sized, ...] = (
            fitted.variance_match,
            noise.dropout_scale,
            noise.inverse_tau,
            *fitted.conformal_scores.values(),
        )
        if any(len(values) != len(self.targets) for values in lists):
            raise ValueError("the calibration needs one entry for each target")
        if any(one and one[0] < 0 for scores in fitted.conformal_scores.values() for one in scores):
            raise ValueError("conformal scores cannot be negative")
        if any(len(set(map(len, scores))) > 1 for scores in fitted.conformal_scores.values()):
            raise ValueError("each target needs the same number of conformal scores")
        return self


class RegressionInfo(Info):
    inputs: list[str] = Field(description="The columns of `input`, in order.")
    targets: list[str] = Field(description="The columns of the outputs, in order.")
    categories: dict[str, list[str]] = Field(description="The values of each input that is text.")
    may_be_empty: list[str] = Field(description="The inputs that a row may leave empty.")


class Gaussian(NamedTuple):
    """Each is (rows, targets), in the user's units. `ap1` has no variance."""

    mean: Floats
    variance: Floats | None = None

    @property
    def deviation(self) -> Floats | float:
        return 1.0 if self.variance is None else np.sqrt(self.variance)

    def conformal_scores(self, targets: Floats) -> Floats:
        return np.asarray(np.abs(targets - self.mean) / self.deviation)


class Regression(Task[RegressionManifest, Gaussian], name="regression"):
    manifest_type, info_type = RegressionManifest, RegressionInfo
    usage = (
        "is a regression model, which takes rows of a table and no images. "
        "Send them as `input` to /v2/models/{name}/infer, or to ap2 predict as a CSV file, "
        "or use ap2serve.Regressor in Python."
    )
    reads, checked_on = "row", "rows"
    takes, gives = Task.takes | {"coverage"}, ("mean", "variance", "interval")

    def __init__(self, manifest: RegressionManifest) -> None:
        super().__init__(manifest)
        inputs = manifest.inputs
        self.input_shape, self.output_names = (len(inputs),), [column.name for column in manifest.targets]
        self.info |= {
            "inputs": [column.name for column in inputs],
            "targets": self.output_names,
            "categories": {column.name: list(column.categories) for column in inputs if column.categories},
            "may_be_empty": [column.name for column in inputs if column.may_be_empty],
        }

    def signature(self) -> Signature:
        targets = len(self.manifest.targets)
        moments = tensors_of({"mean": "FP32", "variance": "FP32"}, targets)
        has_text = any(column.categories for column in self.manifest.inputs)
        inputs = tensors_of({"input": "BYTES" if has_text else "FP32"}, *self.input_shape)
        return Signature(inputs, moments + tensors_of({"interval": "FP32"}, targets, 2))

    def made_up_inputs(self, count: int) -> NDArray[Any]:
        return made_up_codes(self.manifest.inputs, count, seed=0)

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        for method in options.methods:
            self._score_limits(method, options)

    def network_input(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        return standardise(inputs, self.manifest.inputs)

    def tally(self, samples: Iterable[Floats]) -> Columns:
        """The outputs' mean (1/T)·Σŷ and variance (1/T)·Σŷ² − mean² over T samples."""
        mean, square = sample_means(lambda outputs: (outputs, outputs**2), samples)
        return {"mean": mean, "variance": np.maximum(square - mean**2, 0)}

    def scores(self, outputs: Columns, method: Method, calibration: str) -> Gaussian:
        fitted, (centre, unit) = self.manifest.calibration, means_and_stds(self.manifest.targets)
        with np.errstate(over="ignore", invalid="ignore"):
            if (variance := outputs.get("variance")) is not None:
                if method == Method.AP2 and calibration != "none":
                    variance = variance * np.array(fitted.variance_match)
                if calibration == "full":
                    variance = fitted.noise.predictive_variance(variance)
                variance = variance * unit**2
            normal = Gaussian(outputs["mean"] * unit + centre, variance)
            refuse_overflow([values.astype(np.float32) for values in normal if values is not None])
        return normal

    def columns(self, scores: Gaussian, method: str, options: Options) -> Columns:
        columns = {field: values for field, values in scores._asdict().items() if values is not None}
        if limits := self._score_limits(method, options):
            reach = np.array(limits) * scores.deviation
            columns["interval"] = np.stack([scores.mean - reach, scores.mean + reach], axis=2)
        return columns

    def _score_limits(self, method: str, options: Options) -> list[float] | None:
        obstacle = None if options.calibration == "full" else "Intervals are fitted for calibration=full"
        fitted = self.manifest.calibration.conformal_scores
        return score_limits(
            fitted, method, options.coverage, promises="Intervals", examples="rows", obstacle=obstacle
        )
