"""Writing PNG files, and the kinds that Pillow does not read whole."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from ap2serve.images.depth import eight_bits
from ap2serve.images.doubts import Decoding

# The layouts that make Pillow keep the low bytes instead. Grey with alpha is four bytes, as 8-bit RGBA is.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L", "LA;16B": "RGBA"}
_WHITES = {"1": 1, "L;2": 3, "L;4": 15}


def as_png(pixels: NDArray[np.uint8]) -> bytes:
    """What a model sees, for people to look at. `pixels` are (channels, height, width)."""
    file = io.BytesIO()
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue()


def rescale_colour_key(image: Image.Image, stored_as: str) -> None:
    """Pillow brings the pixels to 8 bits, but leaves the transparent colour at the file's depth."""
    key = image.info.get("transparency")
    if key is None:
        return
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in key)
    elif (white := _WHITES.get(stored_as)) and key <= white:
        image.info["transparency"] = key * 255 // white


def read_deep_colour(image: Image.Image, stored_as: str, decoding: Decoding) -> Image.Image:
    """Decodes a 16-bit file twice, for its high and its low bytes, and scales it by the white level."""
    assert isinstance(image, ImageFile.ImageFile) and image.fp
    again = Image.open(image.fp, formats=["PNG"])
    again.tile = [again.tile[0]._replace(args=_LOW_BYTES[stored_as])]
    grey = stored_as == "LA;16B"
    bands = [1] if grey else [0, 1, 2]
    levels = np.empty((image.height, image.width, len(bands)), np.uint16)
    for place, band in enumerate(bands):  # one at a time, to spare memory
        levels[..., place] = np.asarray(again.getchannel(band))
    del again
    for place in range(len(bands)):
        levels[..., place] |= np.asarray(image.getchannel(place), np.uint16) << 8
    key = image.info.get("transparency")
    opaque = None if key is None else Image.fromarray((levels != key).any(axis=2))
    shallow = eight_bits(levels, 16, decoding.preprocessing.white_level, decoding)
    del levels
    result = Image.fromarray(shallow[..., 0] if grey else shallow)
    result.info = {field: value for field, value in image.info.items() if field != "transparency"}
    if alpha := image.getchannel("A") if image.mode == "RGBA" else opaque:
        result.putalpha(alpha)
    return result
