"""Paths, bytes, PIL images and arrays, all through one decoding path."""

import io
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ap2serve.errors import ImageError
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.images.appearance import as_shown
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS, check_size, explained, open_image

ImageSource = str | os.PathLike[str] | bytes | bytearray | Image.Image | NDArray[np.uint8]

# A JPEG this large is decoded at a half to an eighth of its size, if that leaves so many times the
# model's resolution. Its pixels then come within a level or two of a full decode's.
_REDUCE_JPEG_FROM_PIXELS = 8_000_000
_OVERSAMPLING = 8


def load_pixels(
    source: ImageSource,
    preprocessing: Preprocessing,
    *,
    name: str | None = None,
    max_megapixels: float = DEFAULT_MAX_MEGAPIXELS,
) -> NDArray[np.uint8]:
    """What the model sees of `source`, as (channels, height, width). Errors call the picture `name`.

    An array is (height, width) or (height, width, channels), as `numpy.asarray` gives it for a PIL image.
    """
    if isinstance(source, str | os.PathLike):
        name = name or os.fspath(source)
        try:
            with Path(source).open("rb") as file:
                return decode(open_image(file, name, max_megapixels), preprocessing, name)
        except OSError as error:
            raise ImageError(f"{name} cannot be read: {error.strerror}.") from error
        except ValueError as error:  # a NUL, or letters that the locale lacks
            raise ImageError(f"{name!r} is not a valid file name here: {error}.") from error
    name = name or "The image"
    if isinstance(source, bytes | bytearray):
        return decode(open_image(io.BytesIO(source), name, max_megapixels), preprocessing, name)
    image = source if isinstance(source, Image.Image) else _from_array(source, name)
    check_size(image.size, name, max_megapixels)
    return _pixels(image, preprocessing, name)


def decode(image: Image.Image, preprocessing: Preprocessing, name: str) -> NDArray[np.uint8]:
    """Decodes the first frame of a file from `open_image`, and frees it."""
    try:
        if image.width * image.height >= _REDUCE_JPEG_FROM_PIXELS:
            with explained(name):
                _reduce_jpeg(image, preprocessing)
        return _pixels(image, preprocessing, name)
    finally:
        image.close()


def _pixels(image: Image.Image, preprocessing: Preprocessing, name: str) -> NDArray[np.uint8]:
    with explained(name):
        _rescale_colour_key(image)
        image.load()
        shown = as_shown(image, preprocessing.background, name)
        if (
            preprocessing.resize is None
            and (len(shown.mode), shown.height, shown.width) == preprocessing.input_shape
        ):
            # Nothing to fit, and at this size three needless copies cost as much as the decoding.
            return (
                np.frombuffer(shown.tobytes(), np.uint8)
                .reshape(shown.height, shown.width, -1)
                .transpose(2, 0, 1)
            )
        return preprocessing.pixels(shown)


def _reduce_jpeg(image: Image.Image, preprocessing: Preprocessing) -> None:
    needed = _OVERSAMPLING * int(np.max(preprocessing.resize or preprocessing.input_shape))
    for scale in (8, 4, 2):
        # Only a scale that divides both sides keeps the geometry exact.
        if min(image.size) >= scale * needed and image.width % scale == image.height % scale == 0:
            image.draft(None, (image.width // scale, image.height // scale))  # other formats ignore it
            return


def _rescale_colour_key(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    key, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    if key is None or image.format != "PNG" or not tiles:
        return
    stored_as = tiles[0].args
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in key)
    elif (white := {"L;2": 3, "L;4": 15}.get(stored_as)) and key <= white:
        image.info["transparency"] = key * 255 // white


def _from_array(array: object, name: str) -> Image.Image:
    if not isinstance(array, np.ndarray):
        raise ImageError(f"{name} is a {type(array).__name__}. Pass a path, bytes, a PIL image or an array.")
    if array.dtype != np.uint8:
        raise ImageError(f"{name} is an array of {array.dtype}. Pass uint8, with levels from 0 to 255.")
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise ImageError(
            f"{name} has shape {array.shape}. Pass (height, width), or (height, width, 1 to 4 channels)."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
