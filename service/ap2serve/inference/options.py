"""A request's options, read the same way from a query, a form, JSON, the command line and Python."""

import difflib
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    field_validator,
)

from ap2serve.errors import OptionError, first_problem
from ap2serve.text import quoted

DEFAULT_COVERAGE = 0.95
MAX_COMPARED = 8
SEED_LIMIT = 2**53  # beyond it, JavaScript could not send a seed back

_MAX_TEXT = 1000
_METHOD = r"ap1|ap2|mc-[1-9][0-9]{0,8}"
_EXPECTED = {
    "model": "a model's name",
    "version": "a whole number from 1",
    "method": "ap2, ap1, or mc-N with N from 1, such as mc-100",
    "compare": f"up to {MAX_COMPARED} methods, such as ap1,mc-100",
    "calibration": "full, variance or none",
    "seed": "a whole number from 0, below 2^53",
    "input_variance": "a number from 0 to 1, such as 0.01",
    "coverage": "a number between 0 and 1, such as 0.95",
    "coverage_per_class": "true or false",
    "max_error": "a share between 0 and 1, such as 0.02",
    "top_k": "a whole number from 1",
    "embedding": "true or false",
}


def _keyword(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _methods(value: object) -> object:
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        if sum(map(len, value)) > _MAX_TEXT:
            raise ValueError("too long")
        return list(dict.fromkeys(re.findall(r"[^,\s]+", ",".join(value).lower())))
    return value


Method = Annotated[str, Field(pattern=f"^({_METHOD})$"), BeforeValidator(_keyword)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str | None = Field(
        None, coerce_numbers_to_str=True, description="Default: the only or default model."
    )
    version: int | None = Field(None, ge=1, description="Default: the model's highest version.")
    method: Method = Field("ap2", description="`ap2`, `ap1`, or `mc-N` for N dropout samples.")
    compare: Annotated[
        tuple[Method, ...],
        Field(max_length=MAX_COMPARED),
        BeforeValidator(_methods),
        WithJsonSchema({"type": "string"}),
    ] = Field("", validate_default=True, description="Further methods, comma-separated: `ap1,mc-100`.")
    calibration: Annotated[Literal["full", "variance", "none"], BeforeValidator(_keyword)] = Field(
        "full", description="`full`: as fitted to labels. `variance`: only as matched to sampling."
    )
    seed: int | None = Field(None, ge=0, lt=SEED_LIMIT, description="Makes `mc-N` repeatable.")
    input_variance: float = Field(
        0.0, ge=0, le=1, description="Variance of Gaussian pixel noise, for pixels from 0 to 1."
    )
    coverage: float | None = Field(
        None, gt=0, lt=1, description="How often the prediction set should hold the true class. Default 0.95."
    )
    coverage_per_class: bool = Field(
        False, description="Keep `coverage` for every true class, not only on average."
    )
    max_error: float | None = Field(
        None, gt=0, lt=1, description="Gives a `decision`: at most this share of accepted images is wrong."
    )
    top_k: int | None = Field(None, ge=1, description="Keep only the k likeliest classes in the lists.")
    embedding: bool = Field(False, description="Gives `embedding`: the last hidden features.")

    @field_validator("version", "seed", "input_variance", "coverage", "max_error", "top_k", mode="before")
    @classmethod
    def _is_not_boolean(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("true and false are not numbers")
        return value

    @cached_property
    def methods(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.method, *self.compare)))

    @cached_property
    def samples(self) -> int:
        """Dropout samples for each image, over all methods."""
        return sum(int(method[3:]) for method in self.methods if method.startswith("mc-"))

    def used(self) -> dict[str, Any]:
        """What a reply says of them."""
        return {
            "calibration": self.calibration,
            "coverage": self.coverage or DEFAULT_COVERAGE,
            "coverage_per_class": self.coverage_per_class,
            "max_error": self.max_error,
            "input_variance": self.input_variance,
            "seed": self.seed,
        }

    def seeded(self) -> Self:
        """With a fresh seed, if sampling needs one and none was given."""
        if self.seed is None and self.samples:
            return self.model_copy(update={"seed": secrets.randbelow(SEED_LIMIT)})
        return self


def parse_options(given: Iterable[tuple[str, object]]) -> Options:
    """Names and values may have any letter case and stray spaces. A blank value counts as not given."""
    values: dict[str, object] = {}
    for key, value in given:
        name = key.strip().lower()
        if name not in _EXPECTED:
            raise _unknown(name)
        value = value.strip() if isinstance(value, str) else value
        if value is None or (isinstance(value, str) and not value):
            continue
        if name in values:
            value = _merged(name, values[name], value)
        values[name] = value
    if not values:
        return _DEFAULTS
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        name = first_problem(error).field
        raise OptionError(f"{name} must be {_EXPECTED[name]}, not {quoted(values[name])}.") from None


def _merged(name: str, first: object, second: object) -> object:
    if name == "compare" and isinstance(first, str) and isinstance(second, str):
        return f"{first},{second}"
    if str(first).lower() != str(second).lower():
        raise OptionError(f"{name} is given twice, as {quoted(first)} and {quoted(second)}. Give it once.")
    return first


def _unknown(name: str) -> OptionError:
    close = difflib.get_close_matches(name[:40], _EXPECTED, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(_EXPECTED)}."
    return OptionError(f"There is no option {quoted(name)}. {advice}", code="unknown_option")


_DEFAULTS = Options.model_validate({})
