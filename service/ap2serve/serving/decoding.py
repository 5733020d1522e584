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
        """The small pictures with which `span` begins. There are none if the first is a photo."""
        done: list[Picture] = []

        def take_turn(max_pixels: float, turn_s: float) -> bool:
            """False if it stopped at a larger picture."""
            end = time.perf_counter() + turn_s
            for index in span[len(done) :]:
                if (picture := self._decode(uploads, index, preprocessing, max_pixels)) is None:
                    return False
                done.append(picture)
                if time.perf_counter() >= end:
                    break
            return True

        first = uploads[span[0]].data
        if len(span) == 1 and len(first) <= _INLINE_BYTES and first.startswith(_INLINE_SIGNATURES):
            await self._inline.wait_for_turn()
            take_turn(_INLINE_PIXELS, 0)
        while len(done) < len(span) and await self._on(self._small, take_turn, _SMALL_PIXELS, _TURN_S):
            pass
        return done

    async def photo(self, uploads: Sequence[Upload], index: int, preprocessing: Preprocessing) -> Picture:
        """One picture of any size."""
        picture = await self._on(
            self._ordinary, self._decode, uploads, index, preprocessing, _ORDINARY_PIXELS
        )
        if picture is None:
            picture = await self._on(self._large, self._decode, uploads, index, preprocessing, math.inf)
        assert picture is not None
        return picture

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

    def _decode(
        self, uploads: Sequence[Upload], index: int, preprocessing: Preprocessing, max_pixels: float
    ) -> Picture | None:
        name, data = uploads[index]
        try:
            image = open_image(io.BytesIO(data), name, self._max_megapixels)
            return decode(image, preprocessing, name) if pixels_held(image) <= max_pixels else None
        except Ap2Error as error:
            error.index = index
            raise
