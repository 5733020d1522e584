"""Growing damage to images, to see whether confidence falls as accuracy does."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

Bytes = NDArray[np.uint8]


class Corruption(NamedTuple):
    unit: str
    levels: tuple[float, ...]
    apply: Callable[[Bytes, float], Bytes]  # on (images, channels, height, width)


def _noise(pixels: Bytes, std: float) -> Bytes:
    noise = np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    noisy: Bytes = (pixels + 255 * std * noise).round().clip(0, 255).astype(np.uint8)
    return noisy


def _each_plane(pixels: Bytes, change: Callable[[Image.Image], Image.Image]) -> Bytes:
    planes = pixels.reshape(-1, *pixels.shape[2:])
    return np.stack([np.asarray(change(Image.fromarray(plane))) for plane in planes]).reshape(pixels.shape)


def _blur(pixels: Bytes, percent: float) -> Bytes:
    blur = ImageFilter.GaussianBlur(percent / 100 * pixels.shape[3])
    return _each_plane(pixels, lambda plane: plane.filter(blur))


def _rotation(pixels: Bytes, degrees: float) -> Bytes:
    return _each_plane(pixels, lambda plane: plane.rotate(degrees, Image.Resampling.BILINEAR))


CORRUPTIONS = {
    "noise": Corruption("standard deviation, pixels from 0 to 1", (0.02, 0.05, 0.1, 0.2), _noise),
    "blur": Corruption("radius, % of the width", (1.5, 3, 4.5, 6), _blur),
    "rotation": Corruption("degrees", (10, 20, 40, 90), _rotation),
}
