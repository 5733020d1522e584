"""A request's options, read the same way from a query, a form, JSON, the command line and Python.

A field here is an option's only declaration. Its flag, its keyword, its schema and the batch's key follow from it.
"""

import difflib
import re
import secrets
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)

from ap2serve.errors import OptionError, first_problem
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE
from ap2serve.text import quoted

MAX_COMPARED = 8
SEED_LIMIT = 2**53  # beyond it, JavaScript could not send a seed back
NAMING_A_MODEL = ("model", "version")  # these choose who answers, and the others how
PROMISES = ("max_error", "max_miss")  # either of them gives a decision
LISTS = ("compare", "max_miss")  # these may be given several times
_MAX_TEXT = 1000
# A class's name may itself hold commas and colons.
_CLASS_RATE = re.compile(r"\s*+(.+?)\s*+:\s*+([\d.]+(?:[eE]-?\d+)?)\s*(?:,[,\s]*|$)")

Rate = Annotated[float, Field(gt=0, lt=1)]


def _option(default: object, expected: str, description: str) -> Any:
    """`expected` ends the sentence "NAME must be", for a value that is refused."""
    return Field(default, title=expected, description=description)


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


def _class_rates(value: object) -> object:
    if not isinstance(value, str):
        return None if value == {} else value
    if len(value.encode(errors="replace")) > _MAX_TEXT:
        raise ValueError("too long")
    rates: dict[str, float] = {}
    while found := _CLASS_RATE.match(value):
        if rates.setdefault(found[1], float(found[2])) != float(found[2]):
            raise ValueError("a class has two rates")
        value = value[found.end() :]
    if value:
        raise ValueError("a class has no rate")
    return rates


def as_text(value: object) -> object:
    """An option's value as a query or a flag would give it, where it is a list or a mapping."""
    if isinstance(value, Mapping):
        return ",".join(f"{name}:{rate}" for name, rate in value.items())
    return ",".join(value) if isinstance(value, list) else value


def as_flags(values: Mapping[str, object]) -> str:
    def worded(flag: str, value: object) -> str:
        if value is None or value is True:
            return flag if value else f"no {flag}"
        return f"{flag} {as_text(value)}"

    return " and ".join(worded("--" + name.replace("_", "-"), value) for name, value in values.items())


ClassRates = Annotated[dict[str, Rate] | None, BeforeValidator(_class_rates)]


class UsedOptions(BaseModel):
    """The options that a reply repeats, as they were used."""

    calibration: Annotated[Literal["full", "variance", "none"], BeforeValidator(_keyword)] = _option(
        "full",
        "full, variance or none",
        "`full`: as fitted to labels. `variance`: only as matched to sampling.",
    )
    coverage: Rate | None = _option(
        None,
        "a number between 0 and 1, such as 0.95",
        f"How often the prediction set should hold the true class. Default: {DEFAULT_COVERAGE}.",
    )
    coverage_per_class: bool = _option(False, "true or false", "Keeps the coverage for every true class.")
    max_error: Rate | None = _option(
        None,
        "a share between 0 and 1, such as 0.02",
        "Gives a `decision`: at most this share of the accepted images is wrong.",
    )
    max_miss: Annotated[ClassRates, WithJsonSchema({"type": "string"}, "validation")] = _option(
        None,
        "classes that each have one share between 0 and 1, such as defect:0.05,crack:0.1",
        "Gives a `decision`: at most this share of a class is accepted under another label, as in `defect:0.05`.",
    )
    input_variance: Annotated[float, Field(ge=0, le=1)] = _option(
        0.0, "a number from 0 to 1, such as 0.01", "Variance of Gaussian pixel noise, for pixels from 0 to 1."
    )
    seed: Annotated[int, Field(ge=0, lt=SEED_LIMIT)] | None = _option(
        None, "a whole number from 0, below 2^53", "Makes `mc-N` repeatable."
    )


class Options(UsedOptions):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str | None = _option(None, "a model's name", "Default: the only or default model.")
    version: PositiveInt | None = _option(
        None, "a whole number from 1", "Default: the model's highest version."
    )
    method: Annotated[Method, BeforeValidator(_keyword)] = _option(
        Method.AP2,
        "ap2, ap1, or mc-N with N from 1, such as mc-100",
        "`ap2`, `ap1`, or `mc-N` for N samples.",
    )
    compare: Annotated[
        tuple[Method, ...],
        Field(max_length=MAX_COMPARED),
        BeforeValidator(_methods),
        WithJsonSchema({"type": "string"}),
    ] = _option((), f"up to {MAX_COMPARED} methods, such as ap1,mc-100", "Further methods, comma-separated.")
    top_k: PositiveInt | None = _option(None, "a whole number from 1", "Keeps only the k likeliest classes.")
    embedding: bool = _option(False, "true or false", "Gives `embedding`: the last hidden features.")

    @field_validator("*", mode="before")
    @classmethod
    def _is_not_boolean(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and OPTIONS[str(info.field_name)].annotation is not bool:
            raise ValueError("true and false are not numbers")
        return value

    @property
    def decides(self) -> bool:
        return self.max_error is not None or self.max_miss is not None

    @property
    def batch_key(self) -> Hashable:
        """Requests to one model may share a batch if theirs are equal. The seed matters only to sampling."""
        return _shaping(self), str(self.max_miss), self.seed if self.samples else None

    @cached_property
    def methods(self) -> tuple[Method, ...]:
        return tuple(dict.fromkeys((self.method, *self.compare)))

    @cached_property
    def samples(self) -> int:
        """Dropout samples for each image, over all methods."""
        return sum(method.samples for method in self.methods)

    def used(self) -> dict[str, Any]:
        """What a reply says of them."""
        return dict(zip(_USED, _used(self), strict=True), coverage=self.coverage or DEFAULT_COVERAGE)

    def seeded(self) -> Self:
        """With a fresh seed, if sampling needs one and none was given."""
        if self.seed is None and self.samples:
            return self.model_copy(update={"seed": secrets.randbelow(SEED_LIMIT)})
        return self


# In the order in which help and schemas show them.
OPTIONS = dict(sorted(Options.model_fields.items(), key=lambda item: item[0] in UsedOptions.model_fields))
_USED = tuple(UsedOptions.model_fields)
_used, _shaping = attrgetter(*_USED), attrgetter(*OPTIONS.keys() - {*NAMING_A_MODEL, "max_miss", "seed"})


def parse_options(given: Iterable[tuple[str, object]]) -> Options:
    """Names and values may have any letter case and stray spaces. A blank value counts as not given."""
    values: dict[str, object] = {}
    for key, value in given:
        name = key.strip().lower()
        if name not in OPTIONS:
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
        raise OptionError(f"{name} must be {OPTIONS[name].title}, not {quoted(values[name])}.") from None


def _merged(name: str, first: object, second: object) -> object:
    if name in LISTS and isinstance(first, str) and isinstance(second, str):
        return f"{first},{second}"
    if str(first).lower() != str(second).lower():
        raise OptionError(f"{name} is given twice, as {quoted(first)} and {quoted(second)}. Give it once.")
    return first


def _unknown(name: str) -> OptionError:
    close = difflib.get_close_matches(name[:40], OPTIONS, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(OPTIONS)}."
    return OptionError(f"There is no option {quoted(name)}. {advice}", code="unknown_option")


_DEFAULTS = Options.model_validate({})
