"""The metrics of one process at one moment, and how those of several workers are put together.

prometheus_client's own mode for several processes keeps values in files. Counting then fails when
descriptors or disk space run out, or when the folder is cleaned up. These stay in memory.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import Metric

from ap2serve.serving import drift

_NOT_SUMMED = ("ap2_model_info", "ap2_refused_bundles")  # every worker sees the same folder


class Reading(NamedTuple):
    metrics: list[Metric]
    latest_images: dict[str, drift.Window]  # by model

    def lasting(self) -> "Reading":
        """What outlives a worker: its counts do, and its gauges do not, since nothing could clear them."""
        return Reading([metric for metric in self.metrics if metric.type != "gauge"], {})

    def collect(self) -> list[Metric]:
        """For prometheus_client to write out."""
        return [*self.metrics, *drift.gauges(self.latest_images)]


def merged(readings: Iterable[Reading]) -> Reading:
    namesakes: defaultdict[str, list[Metric]] = defaultdict(list)
    latest_images: defaultdict[str, drift.Window] = defaultdict(dict)
    for reading in readings:
        for metric in reading.metrics:
            namesakes[metric.name].append(metric)
        for model, window in reading.latest_images.items():
            latest_images[model] |= window
    return Reading(list(map(_total, namesakes.values())), latest_images)


def _total(namesakes: list[Metric]) -> Metric:
    series = defaultdict(list)
    for metric in namesakes:
        for sample in metric.samples:
            series[sample.name, tuple(sample.labels.items())].append(sample.value)
    total = Metric(metric.name, metric.documentation, metric.type)
    for (name, labels), values in series.items():
        total.add_sample(name, dict(labels), max(values) if name in _NOT_SUMMED else sum(values))
    return total
