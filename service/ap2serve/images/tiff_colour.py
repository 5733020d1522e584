"""What a TIFF's samples mean: which are colours, which is alpha, and which way is white."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from ap2serve.errors import ImageError
from ap2serve.images.depth import eight_bits, scaled
from ap2serve.images.doubts import Decoding
from ap2serve.text import counted

GREYS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
_MODES: dict[int, str] = {
    **dict.fromkeys(GREYS, "L"),
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def unsupported(name: str, what: str) -> ImageError:
    return ImageError(
        f"{name} is a TIFF with {what}, which cannot be read. Save it as a plain grey or RGB picture.",
        code="unsupported_format",
    )


def tag_name(value: int) -> str:
    return getattr(value, "name", str(value))


def check_colours(page: TiffPage, channel_pages: int, name: str) -> None:
    if page.photometric not in _MODES:
        raise unsupported(name, f"{tag_name(page.photometric)} colours")
    bands = (page.samplesperpixel - (_alpha(page) is not None)) * channel_pages
    # Two pages are shown as red and green; of two bands, the second may as well be alpha.
    if page.photometric in GREYS and bands not in (1, 3, min(channel_pages, 3)):
        raise ImageError(
            f"{name} has {bands} {'channels' if channel_pages > 1 else 'bands'}, and a model sees one or three. "
            "Save those that it needs as a grey or RGB picture.",
            code="unsupported_format",
        )


def in_eight_bits(samples: NDArray[Any], page: TiffPage, decoding: Decoding) -> Image.Image:
    """`samples` are (height, width, samples). The picture carries the page's profile and orientation."""
    mode, alpha, name = _MODES[page.photometric], _alpha(page), decoding.name
    if mode == "L" and samples.shape[2] >= 3:
        mode = "RGB"
    bands = Image.getmodebands(mode)
    if samples.shape[2] < bands:
        raise unsupported(name, f"{counted(samples.shape[2], 'band')} of {tag_name(page.photometric)} colour")
    if mode == "P":
        mode, colours = "RGB", _from_palette(samples[..., 0], page, name)
    else:
        white_level = decoding.preprocessing.white_level if mode in ("L", "RGB") else None
        colours = _levels(samples[..., :bands], page, white_level, decoding)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colours = ~colours
    size = samples.shape[1], samples.shape[0]
    opacity = None if alpha is None else _opacity(samples[..., alpha], page.bitspersample)
    del samples  # the largest array of all
    image = Image.frombytes(mode, size, np.ascontiguousarray(colours).data)
    if opacity is not None:
        image = _with_alpha(image, opacity, EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    image.info = {"exif": exif.tobytes(), "icc_profile": page.iccprofile}
    return image


def _alpha(page: TiffPage) -> int | None:
    """Counted from the last sample. Like Pillow, we take an unexplained fourth of RGB for alpha."""
    if page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4 and not page.extrasamples:
        return -1
    kinds = page.extrasamples
    return next((place - len(kinds) for place, kind in enumerate(kinds) if kind in _ALPHAS), None)


def _levels(
    samples: NDArray[Any], page: TiffPage, white_level: int | None, decoding: Decoding
) -> NDArray[np.uint8]:
    bits, unsigned = page.bitspersample, samples.dtype.kind in "ub"
    if not unsigned and page.photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED):
        raise unsupported(decoding.name, f"signed or floating-point {tag_name(page.photometric)} colours")
    if unsigned and bits <= 8:
        return samples if bits == 8 else scaled(samples, 2**bits - 1)
    return eight_bits(samples, bits, white_level, decoding)


def _from_palette(indices: NDArray[Any], page: TiffPage, name: str) -> NDArray[np.uint8]:
    if page.colormap is None or indices.dtype.kind not in "ub":
        raise unsupported(name, "a palette that is missing or does not fit its pixels")
    palette: NDArray[np.uint8] = (page.colormap.T >> 8).astype(np.uint8)
    return palette[indices.view(np.uint8) if indices.dtype == bool else indices]


def _opacity(alpha: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    signed = alpha.dtype.kind == "i"
    return scaled(alpha, 1 if alpha.dtype.kind == "f" else 2 ** (bits - signed) - 1)


def _with_alpha(image: Image.Image, alpha: NDArray[np.uint8], premultiplied: bool) -> Image.Image:
    plain = "L" if image.mode == "L" else "RGB"
    bands = [*image.convert(plain).split(), Image.fromarray(alpha)]
    return Image.merge(plain + ("a" if premultiplied else "A"), bands).convert(plain + "A")
