"""The part of a bundle's `manifest.json` that all tasks share. docs/bundles.md describes the format."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, PositiveInt

FORMAT_VERSION = 3

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    task: str
    name: str = Field(min_length=1)
    version: PositiveInt
    noise: Literal["dropout", "posterior", "head", "input"] = "dropout"  # where the variances come from
    largest_activation: PositiveInt  # values in the largest tensor of one sample; sizes a pass
    largest_sampled_activation: PositiveInt | None = None  # the same after the stem; sizes the chunks of mc-N
    quality: dict[str, JsonValue] = Field(default_factory=dict)
    provenance: dict[str, JsonValue] = Field(default_factory=dict)
    checksums: dict[FileName, str] = Field(default_factory=dict)  # SHA-256 of every other file


def require_distinct(names: Iterable[str], thing: str) -> None:
    listed = list(names)
    if len(set(listed)) < len(listed):
        raise ValueError(f"each {thing} needs a name of its own")
