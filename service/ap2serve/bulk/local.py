"""A job on this machine. Each thread reads and scores batches of its own, with one model between them."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import pyarrow as pa

from ap2serve.bulk.backlog import Backlog
from ap2serve.bulk.output import Output
from ap2serve.bulk.rows import File, Scorer

# A part is written after a tenth of the time so far, within these limits. That is what a kill can lose.
_PART_S = (1.0, 60.0)
_PART_BYTES = 64 << 20
_PART_ROWS = 8192


def run_locally(
    backlog: Backlog, output: Output, scorer: Scorer, threads: int, advance: Callable[[int], object]
) -> None:
    held: list[pa.Table] = []
    rows = size = 0
    began = written = time.monotonic()

    def write() -> None:
        part = pa.concat_tables(held)
        held.clear()  # first, so that an interruption cannot write the rows twice
        output.add(part)

    try:
        for table in scored_batches(iter(backlog), len(backlog), scorer, threads):
            held.append(table)
            advance(len(table))
            rows, size, now = rows + len(table), size + table.nbytes, time.monotonic()
            wait = min(max((now - began) / 10, _PART_S[0]), _PART_S[1])
            if rows >= _PART_ROWS or size >= _PART_BYTES or now - written >= wait:
                write()
                rows, size, written = 0, 0, now
    finally:
        if held:
            write()


def scored_batches(files: Iterator[File], left: int, scorer: Scorer, threads: int) -> Iterator[pa.Table]:
    """In order. `left` is the number of files."""
    running: deque[Future[pa.Table]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        # Batches shrink towards the end, so that a few large photos still occupy every thread.
        while batch := list(islice(files, min(scorer.batch_size, left // (2 * threads - 1) + 1))):
            left -= len(batch)
            running.append(pool.submit(scorer, batch))
            if len(running) > 4 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
