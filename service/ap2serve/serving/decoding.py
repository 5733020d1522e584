"""Decoding uploads in bounded memory, without holding up the event loop."""

import asyncio
import io
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import Ap2Error
from ap2serve.images.formats import open_image, pixels_held
from ap2serve.images.loading import Picture, decode
from ap2serve.serving.watchdog import Watchdog

T = TypeVar("T")

# A thumbnail decodes in less time than it takes to hand it to a thread and back.
_INLINE_BYTES = 8192
_INLINE_PIXELS = 128 * 128
_INLINE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_INLINE_BODY_BYTES = 65_536
# So many in one round of the event loop, or a burst of them would keep the probes waiting.
_INLINE_A_ROUND = 4
# Pictures decode in three lanes, by size, so that a small one never waits for a photo. The largest
# share one thread, so at most one of them is in memory at a time.
_SMALL_PIXELS, _ORDINARY_PIXELS = 1_000_000, 16_000_000
_SMALL_BYTES = 1_000_000
_MAX_THREADS = 8
# A request gives up its thread this often, to let others in and to notice that it was cancelled.
_TURN_S = 0.02


class Upload(NamedTuple):
    name: str
    data: bytes


class Throttle:
    """Lets so many callers on in each round of the event loop, which keeps the rounds short."""

    def __init__(self, a_round: int) -> None:
        self._turns = asyncio.Semaphore(a_round)

    async def wait_for_turn(self) -> None:
        await self._turns.acquire()
        asyncio.get_running_loop().call_soon(self._turns.release)


def _give_way() -> None:
    """When the cores are all busy, probes and passes go before photos. Only Linux ranks single threads."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(5)


class Decoder:
    def __init__(self, threads: int, max_megapixels: float, watchdog: Watchdog) -> None:
        self._max_megapixels, self._watchdog = max_megapixels, watchdog
        threads = min(max(threads, 2), _MAX_THREADS)
        self._inline = Throttle(_INLINE_A_ROUND)
        self._small = ThreadPoolExecutor(threads, "ap2-decode-small")
        self._ordinary = ThreadPoolExecutor(threads, "ap2-decode", _give_way)
        self._large = ThreadPoolExecutor(1, "ap2-decode-large", _give_way)
        self._bodies = ThreadPoolExecutor(1, "ap2-bodies")  # parsing holds the interpreter anyway

    async def small(
        self, uploads: Sequence[Upload], span: range, preprocessing: Preprocessing
    ) -> list[Picture]:
        """The small pictures with which `span` begins, for one turn. There are none if the first is a photo."""
        first, turn = uploads[span[0]].data, partial(self._take_turn, uploads, span, preprocessing)
        if len(span) == 1 and len(first) <= _INLINE_BYTES and first.startswith(_INLINE_SIGNATURES):
            await self._inline.wait_for_turn()
            if pictures := turn(_INLINE_PIXELS):
                return pictures
        return await self._on(self._small, turn, _SMALL_PIXELS)

    async def photo(self, uploads: Sequence[Upload], index: int, preprocessing: Preprocessing) -> Picture:
        """One picture of any size."""
        turn = partial(self._take_turn, uploads, range(index, index + 1), preprocessing)
        ordinary = await self._on(self._ordinary, turn, _ORDINARY_PIXELS)
        return (ordinary or await self._on(self._large, turn, math.inf))[0]

    async def run(self, work: Callable[[], T], size_bytes: int) -> T:
        """Parses or writes a body: on the event loop if it is small, otherwise on a thread."""
        if size_bytes <= _INLINE_BODY_BYTES:
            return work()
        return await self._on(self._small if size_bytes <= _SMALL_BYTES else self._bodies, work)

    def close(self) -> None:
        for pool in (self._small, self._ordinary, self._large, self._bodies):
            pool.shutdown(wait=False, cancel_futures=True)

    async def _on(self, lane: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
        def watched() -> T:
            with self._watchdog.watching():
                return work(*arguments)

        return await asyncio.get_running_loop().run_in_executor(lane, watched)

    def _take_turn(
        self, uploads: Sequence[Upload], span: range, preprocessing: Preprocessing, max_pixels: float
    ) -> list[Picture]:
        """Stops early at a larger picture."""
        pictures, end = [], time.perf_counter() + _TURN_S
        for index in span:
            name, data = uploads[index]
            try:
                image = open_image(io.BytesIO(data), name, self._max_megapixels)
                if pixels_held(image) > max_pixels:
                    break
                pictures.append(decode(image, preprocessing, name))
            except Ap2Error as error:
                error.index = index
                raise
            if time.perf_counter() >= end:
                break
        return pictures
