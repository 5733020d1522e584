"""Which files are opened, and the checks that come before any pixel is decoded."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pi_heif
from PIL import Image, TiffImagePlugin, UnidentifiedImageError, features

from ap2serve.errors import Ap2Error, ImageError, LimitError
from ap2serve.images.doubts import is_hdr
from ap2serve.images.tiff import Tiff

Opened = Image.Image | Tiff

DEFAULT_MAX_MEGAPIXELS = 120.0
# Each row and column costs memory of its own, so a strip can be too dear long before the pixel limit.
MAX_SIDE = 100_000

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.init()

# Pillow knows dozens more, some of which start other programs. These are the only parsers that see user data.
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", *(["AVIF"] if features.check("avif") else []), "HEIF")
EXTENSIONS = frozenset(suffix for suffix, kind in Image.EXTENSION.items() if kind in FORMATS)
_ADVICE = "Use PNG, JPEG, WebP, BMP, GIF, TIFF, AVIF or HEIC."


def open_image(file: IO[bytes], name: str, max_megapixels: float) -> Opened:
    """Reads the header alone. The format is told from the content, never from the name."""
    with explained(name):
        if not file.seekable():
            file = io.BytesIO(file.read())
        start = file.read(16)
        file.seek(0)
        hdr = is_hdr(file)
        try:
            image = Tiff(file, name, max_megapixels) if is_tiff(start) else Image.open(file, formats=FORMATS)
        except UnidentifiedImageError:
            raise _unidentified(start, name) from None
    if hdr and isinstance(image, Image.Image):
        image.info["hdr"] = True
    check_size(image.size, name, max_megapixels)
    return image


def is_tiff(start: bytes) -> bool:
    return start.startswith(tuple(TiffImagePlugin.PREFIXES))


def pixels_held(image: Opened) -> int:
    """The memory that decoding takes, in ordinary pixels. A deep TIFF's count several times."""
    return image.pixels_held if isinstance(image, Tiff) else image.width * image.height


def check_size(size: tuple[int, int], name: str, max_megapixels: float) -> None:
    width, height = size
    if width * height == 0:
        raise ImageError(f"{name} has no pixels.")
    if width * height > max_megapixels * 1e6:
        raise LimitError(
            f"{name} is {width * height / 1e6:.4g} megapixels; the limit is {max_megapixels:g}. "
            "Resize it, or raise --max-megapixels.",
            code="image_too_large",
        )
    if max(size) > MAX_SIDE:
        raise LimitError(
            f"{name} is {width}×{height} pixels; the limit for a side is {MAX_SIDE}. Crop or resize it.",
            code="image_too_large",
        )


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns whatever a decoder raises into an error that names the file."""
    try:
        yield
    except Ap2Error:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(
            f"{name} has far more megapixels than the limit. Resize it, or raise --max-megapixels.",
            code="image_too_large",
        ) from error
    except Exception as error:  # on damaged data, decoders raise nearly every built-in type
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise ImageError(f"{name} is damaged or cut short ({cause}). Save or copy it again.") from error


def align_pillow_limit(max_megapixels: float) -> None:
    """Makes Pillow's process-wide guard follow our limit. For commands; a library leaves it alone.

    The guard stays on, since it also covers what a GIF allocates while its header is read.
    """
    Image.MAX_IMAGE_PIXELS = int(max_megapixels * 1e6)
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what matters of a bad file is in our error


def _unidentified(start: bytes, name: str) -> ImageError:
    if not start:
        return ImageError(f"{name} is empty.")
    for kind in FORMATS:
        accepts = Image.OPEN[kind][1]
        if accepts and len(start) == 16 and accepts(start):
            return ImageError(f"{name} begins like a {kind} file, but its header is damaged. Save it again.")
    if start.startswith(b"\x89PNG"):
        return ImageError(
            f"{name} is a PNG that was damaged by being sent as text. With curl, use --data-binary."
        )
    if start.startswith((b"http://", b"https://")):
        return ImageError(f"{name} is a URL, and none is ever fetched. Send the file itself.")
    return ImageError(f"{name} is not an image in a supported format. {_ADVICE}", code="unsupported_format")
