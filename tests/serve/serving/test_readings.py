from types import SimpleNamespace

import numpy as np
import pytest

from ap2serve.inference.options import parse_options
from ap2serve.promises.accuracy import AccuracyFit
from ap2serve.serving import drift
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.readings import Reading, merged

FIT = AccuracyFit(
    confidences={"ap2": [1, 1]}, accuracies=[0.5, 1], counts=[100, 100], shortfall_slope=0, collapse_slope=0
)


def values(*readings):
    samples = (sample for family in merged(readings).collect() for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


@pytest.fixture
def new_worker(monkeypatch):
    """Gives a worker's watch, and a function that shows it images of one class, each known by a key."""
    monkeypatch.setattr(drift, "fingerprints", lambda columns: columns["keys"])
    manifest = SimpleNamespace(calibration=SimpleNamespace(accuracy_estimate=FIT))
    model = SimpleNamespace(name="birds", version=1, task=SimpleNamespace(gives=["label"], manifest=manifest))

    def started():
        def show(keys, k=0):
            ones = np.ones(len(keys), int)
            columns = {"keys": keys, "class_index": k * ones, "confidence": ones, "unfamiliar": ones < 0}
            watch.observe(model, parse_options([]), columns, len(keys))

        watch = drift.AccuracyWatch()
        watch.set_models([model])
        return watch, show

    return started


def test_counts_outlive_a_worker_and_its_gauges_do_not():
    alive, dead = Metrics(), Metrics()
    for metrics, amount in ((alive, 2), (dead, 5)):
        metrics.batch_size("birds", "ap2").observe(amount)
        metrics.queue_depth.set(amount)
        metrics.refused_bundles.set(amount)
    wanted = [("ap2_batch_size_sum", "birds", "ap2"), ("ap2_batch_size_bucket", "birds", "ap2", "4.0")]
    wanted += [("ap2_queue_depth",), ("ap2_refused_bundles",)]
    assert [values(alive.reading(), dead.reading())[key] for key in wanted] == [7, 1, 7, 5]
    assert [values(alive.reading(), dead.reading().lasting())[key] for key in wanted] == [7, 1, 2, 2]


def test_the_accuracy_covers_the_newest_images_of_all_workers(new_worker):
    (first, show_first), (second, show_second) = new_worker(), new_worker()
    show_second([0])
    assert not values(Reading([], second.windows()))
    show_first(range(900), k=0)
    show_second([*range(800, 1400)] * 3, k=1)
    found = values(Reading([], first.windows()), Reading([], second.windows()))
    assert found["ap2_baseline_accuracy", "birds"] == pytest.approx(0.4 * 0.5 + 0.6 * 1)


def test_a_repeated_image_keeps_one_row_and_the_others_go_stale(new_worker):
    watch, show = new_worker()
    show(range(300))
    show(["probe"] * 9999)
    assert len(watch.windows()["birds"]) == 301
    show(["probe"])
    assert list(watch.windows()["birds"]) == ["probe"]
