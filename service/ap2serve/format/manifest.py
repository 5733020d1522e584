"""The schema of a bundle's `manifest.json`. docs/bundles.md describes the format."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, JsonValue, PositiveInt, field_validator

from ap2serve.format.preprocessing import Preprocessing

FORMAT_VERSION = 1

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Calibration(Record):
    """What was fitted outside the graphs. The keys are the method families `ap1`, `ap2` and `mc`."""

    temperatures: dict[str, Temperature] = {}
    conformal_scores: dict[str, list[FiniteFloat]] = {}  # ascending, one for each held-out image
    novelty_quantiles: list[FiniteFloat] = []  # of familiar images' distances, at evenly spaced levels
    images: dict[str, int] = {}  # how many images each stage used


class Capabilities(Record):
    dropout: bool
    input_noise: bool
    novelty: bool


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    task: Literal["classification"] = "classification"
    name: str = Field(min_length=1)
    version: PositiveInt
    classes: list[str] = Field(min_length=2)
    preprocessing: Preprocessing
    capabilities: Capabilities
    calibration: Calibration = Calibration()
    largest_activation: PositiveInt  # values in the largest tensor of one sample; sizes the chunks of mc-N
    quality: dict[str, JsonValue] = {}
    provenance: dict[str, JsonValue] = {}
    checksums: dict[FileName, str] = {}  # SHA-256 of every other file

    @field_validator("classes")
    @classmethod
    def _are_distinct(cls, classes: list[str]) -> list[str]:
        if len(set(classes)) < len(classes):
            raise ValueError("each class needs a name of its own")
        return classes
