"""Decoding uploads in bounded memory, without holding up the event loop."""

import asyncio
import io
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import Ap2Error
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.images.formats import open_image
from ap2serve.images.loading import decode

T = TypeVar("T")

# A thumbnail decodes in less time than it takes to hand it to a thread and back.
_INLINE_BYTES = 8192
_INLINE_PIXELS = 128 * 128
_INLINE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_INLINE_BODY_BYTES = 65_536
# So many in one round of the event loop, or a burst of them would keep the probes waiting.
_INLINE_A_ROUND = 4
# Larger pictures share one thread, so at most one of them is in memory at a time.
_ORDINARY_PIXELS = 16_000_000
_MAX_THREADS = 8
# A request gives up its thread this often, to let others in and to notice that it was cancelled.
_TURN_S = 0.02


class Upload(NamedTuple):
    name: str
    data: bytes


class Decoder:
    def __init__(self, threads: int, max_megapixels: float) -> None:
        self._max_megapixels = max_megapixels
        self._ordinary = ThreadPoolExecutor(min(max(threads, 2), _MAX_THREADS), "ap2-decode")
        self._inline = asyncio.Semaphore(_INLINE_A_ROUND)
        self._large = ThreadPoolExecutor(1, "ap2-decode-large")

    async def pixels(
        self, uploads: Sequence[Upload], span: range, preprocessing: Preprocessing
    ) -> NDArray[np.uint8]:
        """The stacked pixels of `uploads[i]` for each i in `span`."""
        done: list[NDArray[np.uint8]] = []

        def take_turn(max_pixels: float, turn_s: float) -> bool:
            """False if it stopped at a picture of more than `max_pixels`."""
            end = time.perf_counter() + turn_s
            for index in span[len(done) :]:
                name, data = uploads[index]
                try:
                    image = open_image(io.BytesIO(data), name, self._max_megapixels)
                    if image.width * image.height > max_pixels:
                        return False
                    done.append(decode(image, preprocessing, name))
                except Ap2Error as error:
                    error.index = index
                    raise
                if time.perf_counter() >= end:
                    break
            return True

        loop, first = asyncio.get_running_loop(), uploads[span[0]].data
        if len(span) == 1 and len(first) <= _INLINE_BYTES and first.startswith(_INLINE_SIGNATURES):
            await self._inline.acquire()
            loop.call_soon(self._inline.release)
            take_turn(_INLINE_PIXELS, 0)
        while len(done) < len(span):
            if not await loop.run_in_executor(self._ordinary, take_turn, _ORDINARY_PIXELS, _TURN_S):
                await loop.run_in_executor(self._large, take_turn, math.inf, 0)
        return done[0][None] if len(done) == 1 else np.stack(done)

    async def run(self, work: Callable[[], T], size_bytes: int) -> T:
        """Parses or writes a body: on the event loop if it is small, otherwise on a decoding thread."""
        if size_bytes <= _INLINE_BODY_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._ordinary, work)

    def close(self) -> None:
        for pool in (self._ordinary, self._large):
            pool.shutdown(cancel_futures=True)
