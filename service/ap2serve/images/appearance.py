"""A decoded picture as a viewer shows it: upright, 8 bits, sRGB and opaque."""

import functools
import io
import itertools

import numpy as np
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin

from ap2serve.errors import ImageError

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_MAX_CACHED_PROFILE_BYTES = 1_000_000


def as_shown(image: Image.Image, background: tuple[int, int, int], name: str) -> Image.Image:
    """An `L` or `RGB` picture. `image` is not changed, and is itself the result if it needs nothing."""
    profile, turn = image.info.get("icc_profile"), _turn(image)
    image = _eight_bits(image, name)
    alpha = None
    if image.has_transparency_data:
        with_alpha = "LA" if image.mode in ("1", "L", "LA", "La") else "RGBA"
        image = image if image.mode == with_alpha else image.convert(with_alpha)
        alpha = image.getchannel("A")
    image = _srgb(image, profile)
    if alpha is not None:
        canvas = Image.new("RGB", image.size, background)
        canvas.paste(image, mask=alpha)
        image = canvas
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    if not image.info:  # no metadata at all: spares a plain PNG the search
        return None
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture with damaged EXIF as it is stored
        return None


def _eight_bits(image: Image.Image, name: str) -> Image.Image:
    """Pillow scales deep colour as it decodes, but would clip deep grey."""
    if image.mode == "I":
        raise ImageError(f"{name} has signed or 32-bit pixels, with no set white. Save it in 8 or 16 bits.")
    if image.mode == "F":
        values = np.asarray(image)
        if not (values.min() >= 0 and values.max() <= 1):
            raise ImageError(f"{name} has floating-point pixels outside 0 to 1. Save it in 8 or 16 bits.")
        return Image.fromarray(np.rint(values * 255).astype(np.uint8))
    if not image.mode.startswith("I;16"):
        return image
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    levels = (values >> (bits - 8)).astype(np.uint8)
    white_is_zero = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    grey = Image.fromarray(~levels if white_is_zero else levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _srgb(image: Image.Image, profile: object) -> Image.Image:
    plain = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if profile and isinstance(profile, bytes):
        mode = "CMYK" if image.mode == "CMYK" else plain
        build = _cached_transform if len(profile) <= _MAX_CACHED_PROFILE_BYTES else _transform
        if transform := build(profile, mode):
            return transform.apply(_converted(image, mode))
    return _converted(image, plain)


def _converted(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is sRGB but for rounding, or is one that viewers too would ignore."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = bytes(itertools.chain(*itertools.product(range(0, 256, 51), repeat=len(mode))))
    probe = Image.frombytes(mode, (len(colours) // len(mode), 1), colours)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


_cached_transform = functools.lru_cache(maxsize=16)(_transform)
