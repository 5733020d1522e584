"""Decoding a large JPEG at a half, a quarter or an eighth of its size, which skips most of the work."""

import numpy as np
from PIL import Image, JpegImagePlugin

from ap2serve.bundle.preprocessing import Extent, Preprocessing
from ap2serve.images.appearance import orientation

# Smaller pictures are decoded whole, so that they match other libraries' pipelines to the level.
_REDUCE_FROM_PIXELS = 8_000_000
# The reduction keeps so many times the model's resolution. docs/measurements/speed.md has its effect.
_OVERSAMPLING = 2.5
# The EXIF orientations that move the stored picture's right or bottom edge to the left or the top.
_RIGHT_EDGE_FIRST, _BOTTOM_EDGE_FIRST = (2, 3, 7, 8), (3, 4, 6, 7)


def reduce_jpeg(image: Image.Image, preprocessing: Preprocessing) -> Extent | None:
    """Call before loading. Returns where the picture will lie once it is upright, or None if it stays whole."""
    width, height = image.size
    # A resize that picks single pixels needs those very pixels.
    averages = preprocessing.antialias and preprocessing.interpolation != "nearest"
    if width * height < _REDUCE_FROM_PIXELS or not (
        isinstance(image, JpegImagePlugin.JpegImageFile) and averages
    ):
        return None
    needed = _OVERSAMPLING * int(np.max(preprocessing.resize or preprocessing.input_shape))
    scale = next((scale for scale in (8, 4, 2) if min(width, height) >= scale * needed), None)
    if scale is None:
        return None
    drafted = image.draft(None, (width // scale, height // scale))
    if drafted is None:
        return None
    # Where the scale does not divide a side, the last pixel is only partly picture.
    across, down, turn = *drafted[1][2:], orientation(image)
    x = image.width - across if turn in _RIGHT_EDGE_FIRST else 0
    y = image.height - down if turn in _BOTTOM_EDGE_FIRST else 0
    return Extent(x, y, across, down) if turn < 5 else Extent(y, x, down, across)
