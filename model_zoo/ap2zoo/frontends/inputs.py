"""The preprocessing of an exported model: what its source supplies, and over that what the user gives."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import OptionError, first_problem
from ap2serve.text import counted
from ap2zoo.errors import ModelError
from ap2zoo.frontends.source import Source

log = logging.getLogger(__name__)

_REQUIRED = ("input_shape", "mean", "std")


def size_of(input_shape: Any) -> tuple[int, int] | None:
    """The height and width."""
    if input_shape is None:
        return None
    shape = tuple(np.ravel(input_shape).tolist())
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise OptionError(
            f"The input's shape must be (channels, height, width) with 1 or 3 channels, not {shape}."
        )
    return shape[1], shape[2]


def preprocessing_for(source: Source, given: Mapping[str, Any]) -> Preprocessing:
    """`given` holds fields of `Preprocessing`, and `crop`. None is one not given, and () no background."""
    given = {name: value for name, value in given.items() if value is not None}
    fields = {**source.preprocessing, **given}
    if missing := [f"--{name.replace('_', '-')}" for name in _REQUIRED if name not in fields]:
        raise OptionError(f"{source.name} does not say how pictures are prepared. Give {', '.join(missing)}.")
    channels, *size = fields["input_shape"] = np.ravel(fields["input_shape"]).tolist()
    if (own := source.preprocessing.get("input_shape")) and own[0] != channels:
        raise OptionError(f"{source.name} takes {counted(own[0], 'channel')}, not {channels}.")
    check_resize(source, "--resize", "resize" in given or "crop" in given)
    if (crop := fields.pop("crop", None)) is not None:
        if np.ravel(crop).tolist() * (2 // np.size(crop)) != size:
            raise OptionError(
                f"The crop is what the model sees, so it must be {size[0]}×{size[1]}, not {crop}."
            )
        fields["resize"] = fields.get("resize") or max(size)
    if fields.get("resize") is not None and np.size(fields["resize"]) == 1:
        fields["resize"] = np.ravel(fields["resize"]).item()
    for name in ("mean", "std"):
        levels = np.ravel(fields[name]).tolist()
        fields[name] = levels * channels if len(levels) == 1 else levels
    if not np.size(given.get("background", 0)):
        fields["background"] = None
    if hasattr(fields.get("interpolation"), "value"):  # torchvision names them by an enum
        fields["interpolation"] = fields["interpolation"].value
    try:
        preprocessing = Preprocessing.model_validate(fields)
    except ValidationError as error:
        field, _, message = first_problem(error)
        raise OptionError(f"{field}: {message}." if field else f"{message}.") from error
    if max(map(abs, preprocessing.mean)) > 2:
        raise OptionError("mean and std apply to pixels from 0 to 1. Divide both by 255.")
    return preprocessing


def check_resize(source: Source, option: str, chosen: bool) -> None:
    """A resize that we cannot reproduce is replaced only if the user has `chosen` another, by `option`."""
    if not source.foreign_resize:
        return
    problem = f"{source.name} resizes pictures in a way that a bundle cannot ({source.foreign_resize})"
    if not chosen:
        raise ModelError(
            f"{problem}, so its answers would differ. To accept that, choose a {option} yourself."
        )
    log.warning("%s. With your %s, it sees other pixels than it was trained on.", problem, option)
