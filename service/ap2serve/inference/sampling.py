"""mc-N: real dropout sampling, in chunks whose memory does not grow with N."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.backend.sessions import Runnable
from ap2serve.inference.task import Columns
from ap2serve.promises.scores import Floats

# Values in a chunk's largest tensor: on a CPU they should stay in cache, on a GPU fill it with work.
_CHUNK_VALUES = {"cpu": 1 << 18, "cuda": 1 << 25}
_MAX_CHUNK_ROWS = 4096


class Cancelled(Exception):
    """Nobody waits for the result any more."""


class Settings(NamedTuple):
    """Of one run of a graph."""

    samples: int
    seed: int
    input_variance: float
    temperature: float = 1.0
    cancelled: Callable[[], bool] | None = None

    def feeds(self) -> Columns:
        return {
            name: np.array([getattr(self, name)], np.float32) for name in ("input_variance", "temperature")
        }


def chunk_rows(largest_activation: int, device: str) -> int:
    rows = min(max(_CHUNK_VALUES[device] // largest_activation, 1), _MAX_CHUNK_ROWS)
    return 1 << (rows.bit_length() - 1) if device == "cuda" else rows  # a GPU pads to powers of two


def sample_keys(inputs: Floats, seed: int, samples: range) -> NDArray[np.int64]:
    """One key for each image and sample, from the image's content and never from its place in a batch."""
    salt = seed.to_bytes(8, "little")
    digests = b"".join(hashlib.blake2b(image.tobytes(), digest_size=8, key=salt).digest() for image in inputs)
    counters = np.arange(samples.start + 1, samples.stop + 1, dtype=np.uint64)
    # SplitMix64
    keys = np.frombuffer(digests, "<u8")[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(keys ^ (keys >> np.uint64(31))).view(np.int64)


class Sampler:
    """Runs an mc graph, `rows` samples at a time.

    Its methods take `values`, with a row for each image: the `input`, and the stem's outputs if the graph reads them.
    """

    def __init__(self, body: Runnable, rows: int) -> None:
        self._body, self._rows = body, rows

    def logits(self, values: Columns, samples: int, seed: int, input_variance: float = 0.0) -> Floats:
        """Every sample's logits, as (images, samples, classes)."""
        groups = self.groups(values, Settings(samples, seed, input_variance))
        return np.concatenate([np.concatenate(list(blocks), 1) for blocks in groups])

    def groups(self, values: Columns, settings: Settings) -> Iterator[Iterator[Floats]]:
        """For a few images at a time, the blocks of their samples' logits, without the temperature."""
        size = max(self._rows // settings.samples, 1)
        for start in range(0, len(values["input"]), size):
            yield self._blocks({name: rows[start : start + size] for name, rows in values.items()}, settings)

    def _blocks(self, group: Columns, settings: Settings) -> Iterator[Floats]:
        """Logits for up to `_MAX_CHUNK_ROWS` samples at a time, so that numpy's overhead is paid rarely."""
        known, samples, seed = group | settings.feeds(), settings.samples, settings.seed
        feeds = {name: known[name] for name in self._body.input_names if name in known}
        for first in range(0, samples, _MAX_CHUNK_ROWS):
            keys = sample_keys(group["input"], seed, range(first, min(first + _MAX_CHUNK_ROWS, samples)))
            rows = np.arange(len(keys)).repeat(keys.shape[1])
            size = math.ceil(keys.size / math.ceil(keys.size / self._rows))
            logits = []
            for start in range(0, keys.size, size):
                if settings.cancelled and settings.cancelled():
                    raise Cancelled
                chunk = slice(start, start + size)
                logits += self._body.run({**feeds, "rows": rows[chunk], "keys": keys.ravel()[chunk]})
            yield np.concatenate(logits).reshape(*keys.shape, -1)


def sample_means(terms: Callable[[Floats], Sequence[Floats]], blocks: Iterable[Floats]) -> list[Floats]:
    """The mean of each term over the second axis, the samples, of all blocks."""
    count, totals = 0, list[Floats]()
    for block in blocks:
        sums = [term.sum(1) for term in terms(block)]
        totals = [old + new for old, new in zip(totals, sums, strict=True)] if count else sums
        count += block.shape[1]
    return [total / count for total in totals]
