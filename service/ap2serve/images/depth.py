"""From levels of more than 8 bits to those of 8."""

import logging
import math
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ap2serve.errors import ImageError
from ap2serve.text import printable

log = logging.getLogger(__name__)

_VALUES_AT_A_TIME = 1 << 20
_DARK = 1 / 4  # of the range, which is all that a camera of 14 bits fills
_QUIET_S = 60  # after a warning, since a folder or a client tends to send thousands of the same kind
_warned_at = -math.inf


def eight_bits(levels: NDArray[Any], bits: int, white_level: int | None, name: str) -> NDArray[np.uint8]:
    """`bits` is how many the file has for a level, which may be fewer than the array's type holds."""
    lowest, highest = levels.min(), levels.max()
    if np.isnan(lowest):
        raise ImageError(f"{name} has pixels that are not numbers (NaN). Fill them in.")
    if white_level is not None:
        if (levels[::8, ::8] > white_level).mean() > 0.5:
            _warn(f"{name} is mostly above the model's white level, {white_level}, so it looks white.")
        return scaled(levels, white_level)
    advice = "Save it in 8 or 16 bits, or train or export the model with --white-level."
    if levels.dtype.kind == "f":
        if lowest < 0 or highest > 1:
            raise ImageError(f"{name} has floating-point pixels outside 0 to 1. {advice}")
        return scaled(levels, 1)
    if levels.dtype.kind != "u" or bits > 16:
        kind = "signed " * (levels.dtype.kind == "i")
        raise ImageError(f"{name} has {kind}{bits}-bit pixels, with no set white. {advice}")
    if 0 < highest < 2**bits * _DARK:
        _warn_of_darkness(name, int(highest).bit_length(), bits)
    return np.asarray(levels >> (bits - 8), np.uint8)


def scaled(levels: NDArray[Any], white: float) -> NDArray[np.uint8]:
    """Zero to `white` become 0 to 255, a few rows at a time to spare memory."""
    result = np.empty(levels.shape, np.uint8)
    step = max(_VALUES_AT_A_TIME // levels[0].size, 1)
    for row in range(0, len(levels), step):
        part = levels[row : row + step].astype(np.promote_types(levels.dtype, np.float32))
        result[row : row + step] = np.rint(part.clip(0, white) * (255 / white))
    return result


def check_high_bytes(image: Image.Image, name: str) -> None:
    """The warning of `eight_bits`, for 16-bit colour that Pillow has brought to 8 bits itself."""
    highest = int(np.max(image.getextrema()[:3]))
    if highest < 256 * _DARK:
        _warn_of_darkness(name, 8 + highest.bit_length(), 16)


def _warn_of_darkness(name: str, used_bits: int, bits: int) -> None:
    used_bits += used_bits % 2  # as cameras have them
    _warn(
        f"{name} uses only the lowest {used_bits} of its {bits} bits, so it looks dark to the model. If its "
        f"camera's white is {2**used_bits - 1}, train or export the model with --white-level {2**used_bits - 1}."
    )


def _warn(message: str) -> None:
    global _warned_at
    if time.monotonic() - _warned_at >= _QUIET_S:
        _warned_at = time.monotonic()
        log.warning("%s", printable(message))
