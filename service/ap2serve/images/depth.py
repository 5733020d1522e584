"""From levels of more than 8 bits to those of 8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import ImageError
from ap2serve.images.doubts import Decoding

_VALUES_AT_A_TIME = 1 << 20
_DARK = 1 / 4  # of 16 bits, which is all that a camera of 14 bits fills
_FIFTEEN_BITS_WHITE = 127  # its high byte
_BLACK = 1 / 16  # of a white level


def eight_bits(
    levels: NDArray[Any], bits: int, white_level: int | None, decoding: Decoding
) -> NDArray[np.uint8]:
    """`bits` is how many the file has for a level, which may be fewer than the array's type holds."""
    lowest, highest, name = levels.min(), levels.max(), decoding.name
    if np.isnan(lowest):
        raise ImageError(f"{name} has pixels that are not numbers (NaN). Fill them in.")
    if white_level is not None:
        _check_white_level(levels, highest, white_level, decoding)
        return scaled(levels, white_level)
    advice = "Save it in 8 or 16 bits, or train or export the model with --white-level."
    if levels.dtype.kind == "f":
        if lowest < 0 or highest > 1:
            raise ImageError(f"{name} has floating-point pixels outside 0 to 1. {advice}")
        _check_white_level(levels, highest, 1, decoding)
        return scaled(levels, 1)
    if levels.dtype.kind != "u" or bits > 16:
        kind = "signed " * (levels.dtype.kind == "i")
        raise ImageError(f"{name} has {kind}{bits}-bit pixels, with no set white. {advice}")
    if bits == 16 and highest > 0:  # a file that states another depth means it
        check_sixteen_bits(int(highest), decoding)
    return np.asarray(levels >> (bits - 8), np.uint8)


def scaled(levels: NDArray[Any], white: float) -> NDArray[np.uint8]:
    """Zero to `white` become 0 to 255, a few rows at a time to spare memory."""
    result = np.empty(levels.shape, np.uint8)
    step = max(_VALUES_AT_A_TIME // levels[0].size, 1)
    for row in range(0, len(levels), step):
        part = levels[row : row + step].astype(np.promote_types(levels.dtype, np.float32))
        result[row : row + step] = np.rint(part.clip(0, white) * (255 / white))
    return result


def check_sixteen_bits(highest: int, decoding: Decoding) -> None:
    """Of 15 bits, only a picture that reaches their white differs from one of 16 at half the exposure."""
    has_fifteen = highest >> 8 == _FIFTEEN_BITS_WHITE
    if highest < 2**16 * _DARK or has_fifteen:
        bits = (
            15 if has_fifteen else max(highest.bit_length() + highest.bit_length() % 2, 8)
        )  # as cameras have them
        decoding.review_reason = (
            f"The picture uses only the lowest {bits} of its 16 bits, so it looks dark to the model. Train or "
            f"export the model with its camera's white, such as --white-level {2**bits - 1}."
        )


def _check_white_level(levels: NDArray[Any], highest: float, white: int, decoding: Decoding) -> None:
    some = levels[::4, ::4]
    advice = "Scale it to that level, or train or export the model with another --white-level."
    if 2 * (some > white).sum() > (some > white * _BLACK).sum():
        decoding.review_reason = (
            f"The picture is mostly above the white level, {white}, and is clipped. {advice}"
        )
    elif 0 < highest < white * _BLACK:
        decoding.review_reason = (
            f"The picture is far below the white level, {white}, and looks black. {advice}"
        )
