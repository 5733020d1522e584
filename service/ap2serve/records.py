"""The base of all that a manifest stores, and the checks that its fields share."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from ap2serve.methods import FAMILIES


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def require_distinct(names: Iterable[str], thing: str) -> None:
    listed = list(names)
    if len(set(listed)) < len(listed):
        raise ValueError(f"each {thing} needs a name of its own")


def _is_ascending(values: list[float]) -> list[float]:
    if values != sorted(values):
        raise ValueError("the values must be in ascending order")
    return values


def _is_family(key: str) -> str:
    if key not in FAMILIES:
        raise ValueError("the keys are ap1, ap2 and mc")
    return key


# Either mistake would change the sets and intervals without any sign.
Ascending = Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], AfterValidator(_is_ascending)]
Family = Annotated[str, AfterValidator(_is_family)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
