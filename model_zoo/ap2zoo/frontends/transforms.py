"""Finds the `Preprocessing` that does what a library's own transform does, by running both on test pictures."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from pydantic import ValidationError

from ap2serve.bundle.preprocessing import Interpolation, Preprocessing

Transform = Callable[[Image.Image], ArrayLike]  # gives (channels, height, width)
Resize = int | tuple[int, int] | None

_TOLERANCE = 0.1 / 255


def levels_of(transform: Transform, mode: str = "RGB") -> dict[str, Any]:
    """The input's shape, mean, std and channel order, read off pictures of one colour."""
    black, white, red = (
        np.asarray(transform(Image.new("RGB", (64, 64), colour).convert(mode)), np.float64)
        for colour in ("black", "white", "red")
    )
    centre = np.s_[:, black.shape[1] // 2, black.shape[2] // 2]
    std = 1 / (white - black)[centre]
    return {
        "input_shape": black.shape,
        "mean": _rounded(-black[centre] * std),
        "std": _rounded(std),
        "channel_order": "bgr" if ((red - black)[centre] * std).argmax() == 2 else "rgb",
    }


def reproducing(
    transform: Transform, levels: dict[str, Any], resizes: Iterable[Resize]
) -> Preprocessing | None:
    """The first of ours, with one of these `resizes`, that gives every test picture the same pixels."""
    channels, *sides = levels["input_shape"]
    pictures = [picture.convert("L" if channels == 1 else "RGB") for picture in _test_pictures(max(sides))]
    expected = [np.asarray(transform(picture)) for picture in pictures]
    for resize, interpolation, rounding in product(resizes, get_args(Interpolation), ("nearest", "down")):
        try:
            ours = Preprocessing(**levels, resize=resize, interpolation=interpolation, crop_rounding=rounding)
        except ValidationError:
            continue
        if all(_gives(ours, *pair) for pair in zip(pictures, expected, strict=True)):
            return ours
    return None


def _gives(ours: Preprocessing, picture: Image.Image, expected: NDArray[Any]) -> bool:
    found = ours.normalise(ours.pixels(picture))
    return found.shape == expected.shape and np.abs(found - expected).max() * min(ours.std) <= _TOLERANCE


def _test_pictures(side: int) -> list[Image.Image]:
    """Noise, so that a shift by one pixel shows, in enough widths to meet each rounding of the crop."""
    random = np.random.default_rng(0)
    short = side + side // 4 + 1
    sizes = [(short, short + side // 3 + step) for step in range(6)] + [(side // 2 + 3, side // 3 + 1)]
    return [Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in sizes]


def _rounded(values: NDArray[np.float64]) -> tuple[float, ...]:
    """To the digits that float32 can tell."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in values)
