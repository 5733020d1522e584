"""Compares the pixels that a bundle sees of the user's files with those that the model's library gives it."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
from PIL import Image, ImageOps

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.inference.files import read_batches
from ap2serve.text import counted
from ap2zoo.errors import ModelError
from ap2zoo.frontends.source import Source

log = logging.getLogger(__name__)

_MOST_OPENED, _COMPARED_OF_A_KIND = 2000, 5
_TOLERANCE = 1.5 / 255  # a thin strip is resized in part, which can round a level the other way


def check_pictures(source: Source, preprocessing: Preprocessing, files: Iterable[str]) -> None:
    """Without the source's own transform, or with options that override it, only the decoding is compared."""
    transform = source.transform if preprocessing.model_dump() == source.preprocessing else None
    mode, compared = "L" if preprocessing.input_shape[0] == 1 else "RGB", 0
    for file, picture in _some_of_each_kind(files):
        # We differ on purpose in applying a colour profile, and in decoding a large JPEG at a reduced size.
        neutral = picture.info.pop("icc_profile", None) or picture.format in ("JPEG", "MPO")
        (ours,) = next(read_batches([picture if neutral else file], preprocessing)).pixels
        with warnings.catch_warnings(action="ignore"):  # Pillow remarks on a palette's transparency
            plain = ImageOps.exif_transpose(picture).convert(mode)
        theirs = transform(plain) if transform else preprocessing.normalise(preprocessing.pixels(plain))
        if (
            np.abs(preprocessing.normalise(ours) - np.asarray(theirs)).max() * min(preprocessing.std)
            > _TOLERANCE
        ):
            raise ModelError(
                f"{file} has transparency, so the answer depends on how the model's pictures were read. Give "
                '--background none if by Pillow\'s convert("RGB"), torchvision or OpenCV, or a colour such as 0,0,0.'
                if picture.has_transparency_data and preprocessing.background
                else f"Nothing was written, because {source.name} sees other pixels of {file} through its own "
                "library than in a bundle. Save that picture as an ordinary PNG, or leave it out."
            )
        compared += 1
    if transform and compared:
        log.info(
            "Pictures: the library's own preprocessing gives the same pixels for %s",
            counted(compared, "file"),
        )


def _some_of_each_kind(files: Iterable[str]) -> Iterator[tuple[str, Image.Image]]:
    """Not deep grey ones, which Pillow would clip to white, nor those that it cannot open."""
    seen: Counter[object] = Counter()
    for file in islice(files, _MOST_OPENED):
        with suppress(OSError, ValueError, SyntaxError), Image.open(file) as picture:
            kind: tuple[object, ...] = picture.format, picture.mode, picture.has_transparency_data
            if picture.mode in ("RGBA", "LA"):  # a screenshot's alpha hides nothing, unlike a cut-out's
                kind += (picture.getchannel("A").getextrema() == (255, 255),)
            if seen[kind] < _COMPARED_OF_A_KIND and not picture.mode.startswith(("I", "F")):
                picture.load()
                seen[kind] += 1
                yield file, picture
