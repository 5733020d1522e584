"""The part of a bundle's `manifest.json` that all tasks share. docs/bundles.md describes the format."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, PositiveInt

from ap2serve.records import Record

FORMAT_VERSION = 3

Precision = Literal["float32", "int8", "float16"]
# How much further than float32 each may stray between devices. One rounding that falls the other way changes many.
ROUNDING: dict[Precision, float] = {"float32": 1, "int8": 50, "float16": 30}

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    task: str
    name: str = Field(min_length=1)
    version: PositiveInt
    noise: Literal["dropout", "posterior", "head", "input"] = "dropout"  # where the variances come from
    precision: Precision = "float32"  # of the stem
    largest_activation: PositiveInt  # values in the largest tensor of one sample; sizes a pass
    largest_sampled_activation: PositiveInt | None = None  # the same after the stem; sizes the chunks of mc-N
    quality: dict[str, JsonValue] = Field(default_factory=dict)
    provenance: dict[str, JsonValue] = Field(default_factory=dict)
    checksums: dict[FileName, str] = Field(default_factory=dict)  # SHA-256 of every other file
