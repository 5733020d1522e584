"""The one loop that reads pictures into batches."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import Ap2Error
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS
from ap2serve.images.loading import ImageSource, load_picture
from ap2serve.text import encodable

BATCH_SIZE = 32


class DecodedBatch(NamedTuple):
    indices: tuple[int, ...]  # each picture's place among the sources
    names: tuple[str, ...]
    pixels: NDArray[np.uint8]
    review_reasons: tuple[str | None, ...]  # for each picture whose reading is doubtful, a sentence


class Deferred(NamedTuple):
    """A picture with a name of its own. An `Ap2Error` from `fetch` makes it unreadable."""

    name: str
    fetch: Callable[[], ImageSource]


def read_batches(
    sources: Iterable[ImageSource | Deferred],
    preprocessing: Preprocessing,
    max_megapixels: float = DEFAULT_MAX_MEGAPIXELS,
    unreadable: Callable[[str, Ap2Error], None] | None = None,
    batch_size: int = BATCH_SIZE,
) -> Iterator[DecodedBatch]:
    """`unreadable` gets the name and the error of each bad picture, and the loop goes on. Without it, it raises."""

    def pictures() -> Iterator[tuple[int, str, NDArray[np.uint8], str | None]]:
        for index, source in enumerate(sources):
            name = name_of(source, index)
            try:
                content = source.fetch() if isinstance(source, Deferred) else source
                picture = load_picture(content, preprocessing, name=name, max_megapixels=max_megapixels)
                yield index, name, *picture
            except Ap2Error as error:
                error.index = index
                if unreadable is None:
                    raise
                unreadable(name, error)

    readable = pictures()
    while batch := list(islice(readable, batch_size)):
        indices, names, pixels, reasons = zip(*batch, strict=True)
        yield DecodedBatch(indices, names, np.stack(pixels), reasons)


def name_of(source: ImageSource | Deferred, index: int) -> str:
    if isinstance(source, Deferred):
        return source.name
    return encodable(os.fspath(source)) if isinstance(source, str | os.PathLike) else f"image-{index}"
