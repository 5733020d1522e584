"""Random flips and shifts."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def augment(
    pixels: NDArray[np.uint8], flip: bool, shift: int, random: np.random.Generator
) -> NDArray[np.uint8]:
    """Mirrors half of the images, and moves each by up to `shift` pixels each way, filling with black."""
    count = len(pixels)
    if flip:
        pixels = np.where(random.random((count, 1, 1, 1)) < 0.5, pixels[..., ::-1], pixels)
    if shift:
        padded = np.pad(pixels, ((0, 0), (0, 0), (shift, shift), (shift, shift)))
        top, left = random.integers(2 * shift + 1, size=(2, count))
        pixels = sliding_window_view(padded, pixels.shape[2:], axis=(2, 3))[np.arange(count), :, top, left]
    return pixels
