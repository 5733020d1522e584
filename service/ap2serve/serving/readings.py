"""The metrics of one process at one moment, and how those of several workers are put together.

prometheus_client's own mode for several processes keeps values in files. Counting then fails when
descriptors or disk space run out, or when the folder is cleaned up. These stay in memory.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from operator import add
from typing import Any, Literal, NamedTuple

from prometheus_client import Metric, generate_latest

RECENT_ROWS = 1000
STALE_AFTER_IMAGES = 10_000

Merge = Literal["sum", "max", "recent"]
Series = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name and labels
Row = tuple[Any, ...]
Summarise = Callable[[list[Row]], tuple[float, ...] | None]


class Family(NamedTuple):
    kind: str
    text: str
    merge: Merge
    values: dict[Series, Any]  # numbers; for "recent", `Stamped` rows by their keys
    summary: tuple[Summarise, int] | None = None  # for "recent": a function, and which of its results


Reading = dict[str, Family]


class Stamped(NamedTuple):
    time: float
    images: int  # that its worker had answered by then
    row: Row


class Recent:
    """A row for each of the latest images. One that comes again takes its own earlier place."""

    def __init__(self) -> None:
        self.rows: OrderedDict[Hashable, Stamped] = OrderedDict()
        self._images = 0

    def clear(self) -> None:
        self.rows = OrderedDict()  # not in place: another thread may be in `observe`

    def observe(self, keyed_rows: Iterable[tuple[Hashable, Row]], images: int) -> None:
        """Old rows go even if no new ones come, so that a frozen camera does not leave good figures behind."""
        rows, now = self.rows, time.time()
        self._images += images
        for key, row in keyed_rows:
            rows[key] = Stamped(now, self._images, row)
            rows.move_to_end(key)
        stale = self._images - STALE_AFTER_IMAGES
        while rows and (len(rows) > RECENT_ROWS or next(iter(rows.values())).images <= stale):
            rows.popitem(last=False)


def _newest(some: dict[Hashable, Stamped], others: dict[Hashable, Stamped]) -> dict[Hashable, Stamped]:
    return dict(sorted((some | others).items(), key=lambda item: item[1].time)[-RECENT_ROWS:])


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
                    if (results := summarise([stamped.row for stamped in value.values()])) is None:
                        continue
                    value = results[place]
                metric.add_sample(sample, dict(labels), value)
            yield metric
