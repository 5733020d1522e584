"""Ways to damage images. Each takes bytes shaped (images, channels, height, width) and a level, and repeats exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

Bytes = NDArray[np.uint8]
Damage = Callable[[Bytes, float], Bytes]


def noise(pixels: Bytes, std: float) -> Bytes:
    """`std` is on the pixels' scale of 0 to 1, as for stripes and blotches."""
    return _plus(pixels, std, _normal(*pixels.shape))


def stripes(pixels: Bytes, std: float) -> Bytes:
    return _plus(pixels, std, _normal(len(pixels), 1, pixels.shape[2], 1))


def blotches(pixels: Bytes, std: float) -> Bytes:
    size = pixels.shape[3], pixels.shape[2]
    coarse = map(Image.fromarray, _normal(len(pixels) * pixels.shape[1], 5, 5))
    smooth = np.stack([np.asarray(plane.resize(size, Image.Resampling.BICUBIC)) for plane in coarse])
    return _plus(pixels, std, smooth.reshape(pixels.shape))


def blur(pixels: Bytes, percent_of_width: float) -> Bytes:
    gaussian = ImageFilter.GaussianBlur(percent_of_width / 100 * pixels.shape[3])
    return each_plane(pixels, lambda plane: plane.filter(gaussian))


def sharpening(pixels: Bytes, amount: float) -> Bytes:
    return _plus(pixels, amount / 255, pixels.astype(np.float32) - blur(pixels, 3))


def fading(pixels: Bytes, share: float) -> Bytes:
    """Towards each image's mean level."""
    return _plus(pixels, share / 255, pixels.mean((1, 2, 3), np.float32, keepdims=True) - pixels)


def haze(pixels: Bytes, share: float) -> Bytes:
    return _plus(pixels, share / 255, 255 - pixels)


def exposure(pixels: Bytes, factor: float) -> Bytes:
    return as_bytes(pixels * np.float32(factor))


def banding(pixels: Bytes, levels: float) -> Bytes:
    step = np.float32(255 / (levels - 1))
    return as_bytes((pixels / step).round() * step)


def rotation(pixels: Bytes, degrees: float) -> Bytes:
    return each_plane(pixels, lambda plane: plane.rotate(degrees, Image.Resampling.BILINEAR))


def shift(pixels: Bytes, share: float) -> Bytes:
    height, width = pixels.shape[2:]
    return _affine(pixels, 1, 0, round(share * width), 0, 1, round(share * height))


def zoom(pixels: Bytes, factor: float) -> Bytes:
    (height, width), margin = pixels.shape[2:], (1 - 1 / factor) / 2
    return _affine(pixels, 1 / factor, 0, margin * width, 0, 1 / factor, margin * height)


def shear(pixels: Bytes, slope: float) -> Bytes:
    return _affine(pixels, 1, slope, -slope * pixels.shape[2] / 2, 0, 1, 0)


def each_plane(pixels: Bytes, change: Callable[[Image.Image], Image.Image]) -> Bytes:
    planes = pixels.reshape(-1, *pixels.shape[2:])
    return np.stack([np.asarray(change(Image.fromarray(plane))) for plane in planes]).reshape(pixels.shape)


def as_bytes(levels: NDArray[Any]) -> Bytes:
    rounded: Bytes = levels.round().clip(0, 255).astype(np.uint8)
    return rounded


def _normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _plus(pixels: Bytes, amount: float, change: NDArray[Any]) -> Bytes:
    return as_bytes(pixels + np.float32(255 * amount) * change)


def _affine(pixels: Bytes, *matrix: float) -> Bytes:
    return each_plane(
        pixels,
        lambda plane: plane.transform(plane.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR),
    )


# The growing damage of an evaluation's report: what each level means, the levels, and how they are applied.
CORRUPTIONS: dict[str, tuple[str, tuple[float, ...], Damage]] = {
    "noise": ("standard deviation, pixels from 0 to 1", (0.02, 0.05, 0.1, 0.2), noise),
    "blur": ("radius, % of the width", (1.5, 3, 4.5, 6), blur),
    "rotation": ("degrees", (10, 20, 40, 90), rotation),
}
