"""A decoded picture as a viewer shows it: upright, 8 bits, sRGB and opaque."""

import functools
import io
import itertools

import numpy as np
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin

from ap2serve.images.depth import eight_bits
from ap2serve.images.doubts import Decoding, check_ink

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


def as_shown(image: Image.Image, decoding: Decoding) -> Image.Image:
    """An `L` or `RGB` picture. `image` is not changed, and is itself the result if it needs nothing."""
    profile, turn = image.info.get("icc_profile"), _UPRIGHT.get(orientation(image))
    image = _eight_bits(image, decoding)
    alpha = None
    if image.has_transparency_data:
        with_alpha = "LA" if image.mode in ("1", "L", "LA", "La") else "RGBA"
        image = image if image.mode == with_alpha else image.convert(with_alpha)
        alpha = image.getchannel("A")
    image = _srgb(image, profile)
    if alpha is not None and (background := decoding.preprocessing.background) is not None:
        canvas = Image.new("RGB", image.size, background)
        canvas.paste(image, mask=alpha)
        image = canvas
    if alpha is not None:
        check_ink(image, alpha, decoding)
    return image if turn is None else image.transpose(turn)


def orientation(image: Image.Image) -> int:
    """EXIF's number, from 1 for upright to 8."""
    if not image.info:  # no metadata at all: spares a plain PNG the search
        return 1
    try:
        found = image.getexif().get(ExifTags.Base.Orientation)
        return int(found) if found is not None and found in _UPRIGHT else 1
    except Exception:  # viewers show a picture with damaged EXIF as it is stored
        return 1


def _eight_bits(image: Image.Image, decoding: Decoding) -> Image.Image:
    """Pillow scales deep colour as it decodes, but would clip deep grey."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (8 * values.itemsize,))[0]
    if image.format == "HEIF":  # it states its depth, and its decoder has stretched the levels already
        levels = (values >> 8).astype(np.uint8)
    else:
        levels = eight_bits(values, bits, decoding.preprocessing.white_level, decoding)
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
