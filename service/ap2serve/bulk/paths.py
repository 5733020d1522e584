"""Which names are pictures, and which are addresses in object storage."""

import os
import re

from ap2serve.images.formats import EXTENSIONS

# Pictures that cannot be read are listed too, so that each gets a row that says so.
_UNREAD = (
    "jp2 j2k j2c jpf jpx jxl jxr wdp pbm pgm ppm pnm pfm tga pcx ico psd xcf svg exr hdr dds qoi sgi ras "
    "dcm dicom fits fit svs ndpi czi nd2 dng cr2 cr3 crw nef nrw arw orf raf rw2 pef srw raw"
)
PICTURES = EXTENSIONS | {f".{suffix}" for suffix in _UNREAD.split()}

_ADDRESS = re.compile(r"[A-Za-z][\w+.-]+://")


def is_remote(path: str) -> bool:
    return bool(_ADDRESS.match(path))


def is_absolute(path: str) -> bool:
    return is_remote(path) or os.path.isabs(path)  # noqa: PTH117


def absolute(path: str) -> str:
    """Without following links: two links to one picture are two entries of an archive."""
    return path if is_remote(path) else os.path.abspath(path)  # noqa: PTH100
