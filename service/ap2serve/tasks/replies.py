"""The reply of `POST /predict` and of `Predictor.predict`.

A field of `Estimate` is its only declaration. Its schema, its tensor in `/v2` and its column in an archive follow.
"""

from collections.abc import Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, Field

from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options, UsedOptions
from ap2serve.inference.task import RANKING, Columns, TensorMetadata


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
        None, description="The accepted images keep `max_error` and `max_miss`. Null without those options."
    )
    review_reason: str | None = Field(
        None,
        description="Why a person should check this image whatever its numbers say. It is never accepted.",
    )
    id: str | None = Field(None, description="Names the image under `/review`. Null without a store.")
    audit: bool | None = Field(None, description="Whether it was drawn for an audit. Null without a store.")
    embedding: list[float] | None = Field(
        None, description="The last hidden features, with the noise off. Null without that option."
    )


class Prediction(Estimate):
    comparisons: dict[str, Estimate] = Field(description="The answers of the methods in `compare`.")


class Reply(BaseModel):
    model: str
    version: str
    classes: list[str]
    predictions: list[Prediction] = Field(description="In the order of the images.")
    options: UsedOptions
    timings_ms: dict[str, float] = Field(
        description="Each method's time from the input tensor to its numbers, for the batch it ran in."
    )


def _without_null(annotation: Any) -> Any:
    return get_args(annotation)[0] if NoneType in get_args(annotation) else annotation


FIELD_TYPES = {name: _without_null(field.annotation) for name, field in Estimate.model_fields.items()}
_NULLS = dict.fromkeys(FIELD_TYPES)
# Until a reply is written, and in /v2, a list of classes is a mask.
_MASKS = {name for name, kind in FIELD_TYPES.items() if kind == list[str]}
_DATATYPES = {str: "BYTES", int: "INT64", float: "FP32", bool: "BOOL", list[float]: "FP32", list[str]: "BOOL"}


def output_tensor(field: str, classes: int) -> TensorMetadata:
    kind = FIELD_TYPES[field]
    shape = [-1, classes] if get_origin(kind) is list else [-1]
    return TensorMetadata(name=field, datatype=_DATATYPES[kind], shape=shape)


def _estimates(
    names: Sequence[str], method: str, columns: Columns, classes: list[str]
) -> list[dict[str, Any]]:
    estimates = [dict(_NULLS, name=name, method=method) for name in names]
    for field, rows in columns.items():
        if field in _MASKS:
            for estimate, ranking, mask in zip(
                estimates, columns[RANKING].tolist(), rows.tolist(), strict=True
            ):
                estimate[field] = [classes[k] for k in ranking if mask[k]]
        elif field != RANKING:
            for index, value in enumerate(rows.tolist()):
                estimates[index][field] = value
    return estimates


def reply_fields(model: Model, names: Sequence[str], answers: Answers, options: Options) -> dict[str, Any]:
    """A `Reply` as plain values, which the server can write out without validating them."""
    classes = model.task.output_names
    estimates = {m: _estimates(names, m, columns, classes) for m, columns in answers.columns.items()}
    predictions = [
        {**estimate, "comparisons": {method: estimates[method][i] for method in options.compare}}
        for i, estimate in enumerate(estimates[options.method])
    ]
    return {
        "model": model.name,
        "version": str(model.version),
        "classes": classes,
        "predictions": predictions,
        "options": options.used(),
        "timings_ms": {method: round(ms, 3) for method, ms in answers.timings_ms.items()},
    }
