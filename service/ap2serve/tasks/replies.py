"""The reply of `POST /predict` and of `Predictor.predict`."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options
from ap2serve.tasks.image_task import ImageTask


class Estimate(BaseModel):
    """One method's answer for one image. Lists follow `classes`, or `class_indices` under `top_k`."""

    name: str = Field(description="The file's name, or `image-0`, `image-1`, ... where there is none.")
    method: str
    label: str | None = Field(description="The likeliest class. Null only for a multi-label model.")
    class_index: int | None = Field(description="The place of `label` in `classes`.")
    confidence: float | None = Field(description="The probability of `label`.")
    labels: list[str] | None = Field(
        None, description="A multi-label model's classes with a probability above 0.5, likeliest first."
    )
    class_indices: list[int] | None = Field(description="Under `top_k`, the lists' classes, likeliest first.")
    probabilities: list[float]
    variances: list[float] | None = Field(
        description="Variance of each probability under dropout and input noise. Null for `ap1`."
    )
    logit_means: list[float]
    logit_variances: list[float] | None
    entropy: float = Field(description="Of the probabilities, in nats.")
    mutual_information: float | None = Field(description="The part of the entropy that is due to the noise.")
    prediction_set: list[str] | None = Field(
        description="Holds the true class as often as `coverage` says. Null where that was not fitted."
    )
    novelty: float | None = Field(description="The share of familiar images that look less unusual.")
    unfamiliar: bool | None = Field(description="If true, do not trust the other numbers.")
    decision: Literal["accept", "review"] | None = Field(
        None, description="At most `max_error` of the accepted images are wrong. Null without that option."
    )
    review_reason: str | None = Field(
        None,
        description="Why a person should check this image whatever its numbers say. It is never accepted.",
    )
    embedding: list[float] | None = Field(
        None, description="The last hidden features, with the noise off. Null without that option."
    )


class Prediction(Estimate):
    comparisons: dict[str, Estimate] = Field(description="The answers of the methods in `compare`.")


class UsedOptions(BaseModel):
    calibration: str
    coverage: float
    coverage_per_class: bool = False
    max_error: float | None = Field(None, description="The request's, or else the server's default.")
    input_variance: float
    seed: int | None = Field(description="Send it back to repeat an `mc-N` answer.")


class Reply(BaseModel):
    model: str
    version: str
    classes: list[str]
    predictions: list[Prediction] = Field(description="In the order of the images.")
    options: UsedOptions
    timings_ms: dict[str, float] = Field(
        description="Each method's time from the input tensor to its numbers, for the batch it ran in."
    )


_NULLS = dict.fromkeys(Estimate.model_fields)


def reply_fields(model: Model, names: Sequence[str], answers: Answers, options: Options) -> dict[str, Any]:
    """A `Reply` as plain values, which the server can write out without validating them."""
    task = model.task.expect(ImageTask)
    estimates = {
        method: [
            {**_NULLS, "name": name, "method": method, **fields}
            for name, fields in zip(names, task.estimates(columns), strict=True)
        ]
        for method, columns in answers.columns.items()
    }
    predictions = [
        {**estimate, "comparisons": {method: estimates[method][i] for method in options.compare}}
        for i, estimate in enumerate(estimates[options.method])
    ]
    return {
        "model": model.name,
        "version": str(model.version),
        "classes": task.output_names,
        "predictions": predictions,
        "options": options.used(),
        "timings_ms": {method: round(ms, 3) for method, ms in answers.timings_ms.items()},
    }
