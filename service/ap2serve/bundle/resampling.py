"""`cv2.resize`, which interpolates between the nearest pixels however far it shrinks a picture."""

import numpy as np
from numpy.typing import NDArray

_REACH = {"bilinear": 1, "bicubic": 2, "lanczos": 4}  # pixels to either side
_CUBIC = -0.75  # OpenCV's slope; Pillow's is −0.5


def resized_part(
    pixels: NDArray[np.uint8], height: int, width: int, rows: range, columns: range, interpolation: str
) -> NDArray[np.uint8]:
    """`rows` and `columns` of `pixels` resized to `height` and `width`. The rest is never computed."""
    y, y_weights = _taps(pixels.shape[0], height, rows, interpolation)
    x, x_weights = _taps(pixels.shape[1], width, columns, interpolation)
    planes = np.atleast_3d(pixels)
    total = np.zeros((len(rows), len(columns), planes.shape[2]), np.float32)
    for row, weight in zip(y.T, y_weights.T, strict=True):
        near = planes[row[:, None, None], x]  # (rows, columns, taps, channels)
        total += weight[:, None, None] * np.einsum("yxtc,xt->yxc", near, x_weights)
    levels: NDArray[np.uint8] = np.rint(total).clip(0, 255).astype(np.uint8)
    return levels.reshape(total.shape[: pixels.ndim])


def _taps(
    before: int, after: int, kept: range, interpolation: str
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The pixels along one side that each new one is mixed from, and their weights."""
    places, step = np.array(kept)[:, None], 1 / (after / before)  # rounded as OpenCV rounds it
    if interpolation == "nearest":
        return np.minimum(places * step, before - 1).astype(np.int64), np.ones(places.shape, np.float32)
    centres, reach = (places + 0.5) * step - 0.5, _REACH[interpolation]
    sources = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)
    d = np.abs(sources - centres)
    if interpolation == "bilinear":
        weights = 1 - d
    elif interpolation == "bicubic":
        weights = np.where(
            d <= 1, ((_CUBIC + 2) * d - _CUBIC - 3) * d**2 + 1, _CUBIC * (d - 1) * (d - 2) ** 2
        )
    else:
        weights = np.sinc(d) * np.sinc(d / reach)
    return sources.clip(0, before - 1), (weights / weights.sum(1, keepdims=True)).astype(np.float32)
