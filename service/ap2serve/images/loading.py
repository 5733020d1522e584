"""Paths, bytes, PIL images and arrays, all through one decoding path."""

import io
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ap2serve.bundle.preprocessing import Extent, Preprocessing
from ap2serve.errors import ImageError
from ap2serve.images import png
from ap2serve.images.appearance import as_shown, orientation
from ap2serve.images.depth import check_sixteen_bits
from ap2serve.images.doubts import HDR, SEVERAL_FRAMES, Decoding
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS, Opened, check_size, explained, open_image
from ap2serve.images.jpeg import reduce_jpeg
from ap2serve.images.tiff import Tiff

ImageSource = str | os.PathLike[str] | bytes | bytearray | Image.Image | NDArray[np.uint8]


class Picture(NamedTuple):
    pixels: NDArray[np.uint8]  # what the model sees, as (channels, height, width)
    review_reason: str | None  # why that may not be what the file shows


def load_picture(
    source: ImageSource,
    preprocessing: Preprocessing,
    *,
    name: str | None = None,
    max_megapixels: float = DEFAULT_MAX_MEGAPIXELS,
) -> Picture:
    """Errors call the picture `name`.

    An array is (height, width) or (height, width, channels), as `numpy.asarray` gives it for a PIL image.
    """
    if isinstance(source, str | os.PathLike):
        name = name or os.fspath(source)
        with _opened(source, name) as file:
            return decode(open_image(file, name, max_megapixels), preprocessing, name)
    name = name or "The image"
    if isinstance(source, bytes | bytearray):
        return decode(open_image(io.BytesIO(source), name, max_megapixels), preprocessing, name)
    image = source if isinstance(source, Image.Image) else _from_array(source, name)
    check_size(image.size, name, max_megapixels)
    decoding = Decoding(name, preprocessing)
    with explained(name):
        return Picture(_pixels(image, decoding), decoding.review_reason)


def as_file(source: ImageSource, name: str) -> bytes:
    """A file from which `load_picture` gets the same picture as from `source`."""
    if isinstance(source, str | os.PathLike):
        with _opened(source, name) as file:
            return file.read()
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    image, saved = source if isinstance(source, Image.Image) else _from_array(source, name), io.BytesIO()
    with explained(name):
        if ";16" in _stored_as(image) and image.format == "PNG" and (stream := getattr(image, "fp", None)):
            stream.seek(0)  # loading it would lose the low bytes
            return bytes(stream.read())
        image.load()
        exif, profile = Image.Exif(), image.info.get("icc_profile")
        exif[ExifTags.Base.Orientation] = orientation(image)
        kind = "TIFF" if image.mode in ("CMYK", "I", "F") else "PNG"
        if kind == "PNG" and image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.copy().save(saved, kind, exif=exif, icc_profile=profile, compress_level=1)  # a copy has no tags
    return saved.getvalue()


@contextmanager
def _opened(path: str | os.PathLike[str], name: str) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:  # noqa: PTH123  (a `Path` costs a twentieth of a small JPEG)
            yield file
    except OSError as error:
        raise ImageError(f"{name} cannot be read: {error.strerror}.") from error
    except ValueError as error:  # a NUL, or letters that the locale lacks
        raise ImageError(f"{name!r} is not a valid file name here: {error}.") from error


def decode(image: Opened, preprocessing: Preprocessing, name: str) -> Picture:
    """Decodes the first frame of a file from `open_image`, and frees it."""
    decoding = Decoding(name, preprocessing)
    with closing(image), explained(name):
        # The further pictures of a JPEG or a HEIC are previews, depth maps and the like.
        if image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False):
            decoding.review_reason = SEVERAL_FRAMES
        frame = image.picture(decoding) if isinstance(image, Tiff) else image
        if frame.info.get("hdr"):
            decoding.review_reason = HDR
        with closing(frame):
            return Picture(
                _pixels(frame, decoding, reduce_jpeg(frame, preprocessing)), decoding.review_reason
            )


def _pixels(image: Image.Image, decoding: Decoding, extent: Extent | None = None) -> NDArray[np.uint8]:
    shown, preprocessing = as_shown(_loaded(image, decoding), decoding), decoding.preprocessing
    if preprocessing.resize is None and (len(shown.mode), *shown.size[::-1]) == preprocessing.input_shape:
        # Nothing to fit, and at this size three needless copies cost as much as the decoding.
        levels = np.frombuffer(shown.tobytes(), np.uint8)
        return levels.reshape(shown.height, shown.width, -1).transpose(2, 0, 1)
    return preprocessing.pixels(shown, extent)


def _loaded(image: Image.Image, decoding: Decoding) -> Image.Image:
    """Of 16-bit colour, Pillow keeps only the high bytes."""
    deep_colour = ";16" in _stored_as(image) and len(image.getbands()) > 1 and image.format != "BMP"
    if deep_colour and decoding.preprocessing.white_level and image.format == "PNG":
        return png.read_deep_colour(image, _stored_as(image), decoding)
    if image.format == "PNG":
        png.rescale_colour_key(image, _stored_as(image))
    image.load()
    if deep_colour and image.mode != "CMYK" and decoding.preprocessing.white_level:
        decoding.review_reason = (
            "Pillow cannot scale this picture by the white level. Pass its path or its bytes."
        )
    elif deep_colour and image.mode != "CMYK":
        check_sixteen_bits(int(np.max(image.getextrema()[:3])) << 8, decoding)
    return image


def _stored_as(image: Image.Image) -> str:
    """Pillow's name for the file's layout, such as `RGB;16B`. It is known only until the picture is loaded."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _from_array(array: object, name: str) -> Image.Image:
    if not isinstance(array, np.ndarray):
        raise ImageError(f"{name} is a {type(array).__name__}. Pass a path, bytes, a PIL image or an array.")
    if array.dtype != np.uint8:
        raise ImageError(f"{name} is an array of {array.dtype}. Pass uint8, with levels from 0 to 255.")
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise ImageError(
            f"{name} has shape {array.shape}. Pass (height, width), or (height, width, 1 to 4 channels). "
            "Give a stack of grey images as a list, or with a last axis of length 1."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
