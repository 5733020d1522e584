"""Files that can be decoded, but of which the model may see something else than their owner does."""

from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image

from ap2serve.bundle.preprocessing import Preprocessing

SEVERAL_FRAMES = (
    "The file has several frames or pages, and the model saw only the first. Save each by itself."
)

HDR = "The picture is in HDR, which the model sees washed out. Save it in sRGB."

_HEADER_BYTES = 4096
_PQ_OR_HLG = (b"\x10", b"\x12")  # the transfer curves of HDR, by their numbers in H.273
_SAMPLED_SIDE = 256
_INVISIBLE, _FAINT = 16, 64  # differences from the background, in levels of 255
_CUT_OUT_FROM = 0.1  # the transparent share of a picture, beyond rounded corners and the like


@dataclass(slots=True)
class Decoding:
    """One picture on its way to pixels. A step that has to guess leaves the reason for a review here."""

    name: str
    preprocessing: Preprocessing
    review_reason: str | None = None


def is_hdr(file: IO[bytes]) -> bool:
    """By the first description of colours in a PNG, an AVIF or a HEIC, which Pillow does not pass on."""
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    if header.startswith(b"\x89PNG"):
        return header.partition(b"IDAT")[0].partition(b"\x04cICP")[2][1:2] in _PQ_OR_HLG
    colours = header.partition(b"colr")[2] if header[4:8] == b"ftyp" else b""
    return colours.startswith(b"nclx") and colours[7:8] in _PQ_OR_HLG


def check_ink(shown: Image.Image, alpha: Image.Image, decoding: Decoding) -> None:
    """Doubts a picture whose opaque part looks like what the model sees in place of its transparent part."""
    size = min(shown.width, _SAMPLED_SIDE), min(shown.height, _SAMPLED_SIDE)
    opacity = np.asarray(alpha.resize(size, Image.Resampling.NEAREST))
    if not (clear := opacity < 128).any():
        return
    background = decoding.preprocessing.background
    mode = "L" if decoding.preprocessing.input_shape[0] == 1 else "RGB"
    colours = np.atleast_3d(np.asarray(shown.resize(size, Image.Resampling.NEAREST).convert(mode), np.int16))
    ink = opacity >= opacity.max() / 2
    if background is not None:
        behind = np.asarray(Image.new("RGB", (1, 1), background).convert(mode)).ravel()
    elif ink.all():
        return
    else:
        behind = np.median(colours[~ink], axis=0)
    half, nearly_all = np.quantile(np.abs(colours[ink] - behind).max(1), (0.5, 0.99))
    if nearly_all < _FAINT or (half < _INVISIBLE and clear.mean() >= _CUT_OUT_FROM):
        decoding.review_reason = (
            "The picture vanishes into the colour that the model sees behind its transparency. "
            "Save it on a background on which it shows."
        )
