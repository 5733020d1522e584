"""The metrics of one process at one moment, and how those of several workers are put together.

prometheus_client's own mode for several processes keeps values in files. Counting then fails when
descriptors or disk space run out, or when the folder is cleaned up. These stay in memory.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from operator import add, itemgetter
from typing import Any, Literal, NamedTuple

from prometheus_client import Metric, generate_latest

RECENT_ROWS = 1000

Merge = Literal["sum", "max", "recent"]
Series = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name and labels
Row = tuple[Any, ...]
Summarise = Callable[[list[Row]], tuple[float, ...] | None]


class Family(NamedTuple):
    kind: str
    text: str
    merge: Merge
    values: dict[Series, Any]  # numbers; for "recent", lists of times and rows
    summary: tuple[Summarise, int] | None = None  # for "recent": a function, and which of its results


Reading = dict[str, Family]


class Recent:
    """A row for each of the latest images."""

    def __init__(self) -> None:
        self.rows: deque[tuple[float, Row]] = deque(maxlen=RECENT_ROWS)

    def observe(self, rows: Iterable[Row]) -> None:
        now = time.time()
        self.rows.extend([(now, row) for row in rows])


def _newest(some: list[tuple[float, Row]], others: list[tuple[float, Row]]) -> list[tuple[float, Row]]:
    return sorted(some + others, key=itemgetter(0))[-RECENT_ROWS:]


_MERGES: dict[Merge, Callable[[Any, Any], Any]] = {"sum": add, "max": max, "recent": _newest}


def merged(readings: Iterable[Reading]) -> Reading:
    total: Reading = {}
    for reading in readings:
        for name, family in reading.items():
            values, merge = total.setdefault(name, family._replace(values={})).values, _MERGES[family.merge]
            for series, value in family.values.items():
                values[series] = merge(values[series], value) if series in values else value
    return total


def lasting(reading: Reading) -> Reading:
    """What outlives a worker: its counts do, and its gauges do not, since nothing could clear them."""
    return {name: f for name, f in reading.items() if f.kind != "gauge"}


def exposition(reading: Reading) -> bytes:
    return generate_latest(_Collector(reading))


class _Collector(NamedTuple):
    reading: Reading

    def collect(self) -> Iterable[Metric]:
        for name, family in self.reading.items():
            metric = Metric(name, family.text, family.kind)
            for (sample, labels), value in family.values.items():
                if family.summary:
                    summarise, place = family.summary
                    if (results := summarise([row for _, row in value])) is None:
                        continue
                    value = results[place]
                metric.add_sample(sample, dict(labels), value)
            yield metric
