from prometheus_client.parser import text_string_to_metric_families

from ap2serve.serving.metrics import Metrics
from ap2serve.serving.readings import Recent, exposition, lasting, merged


def mean_and_count(rows):
    return (sum(value for (value,) in rows) / len(rows), len(rows)) if len(rows) > 1 else None


def values(*readings):
    families = text_string_to_metric_families(exposition(merged(readings)).decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_counts_outlive_a_worker_and_its_gauges_do_not():
    alive, dead = Metrics(), Metrics()
    for metrics, amount in ((alive, 2), (dead, 5)):
        metrics.batch_size("birds", "ap2").observe(amount)
        metrics.queue_depth.set(amount)
        metrics.refused_bundles.set(amount)
    wanted = [("ap2_batch_size_sum", "ap2", "birds"), ("ap2_batch_size_bucket", "4.0", "ap2", "birds")]
    wanted += [("ap2_queue_depth",), ("ap2_refused_bundles",)]
    assert [values(alive.reading(), dead.reading())[key] for key in wanted] == [7, 1, 7, 5]
    assert [values(alive.reading(), lasting(dead.reading()))[key] for key in wanted] == [7, 1, 2, 2]


def test_recent_gauges_cover_the_newest_images_of_all_workers():
    workers = Metrics(), Metrics()
    first, second = (metrics.recent({"mean": "", "count": ""}, mean_and_count) for metrics in workers)
    first("birds").observe([(key, (1,)) for key in range(900)], 900)
    second("birds").observe([(key, (0,)) for key in range(800, 1400)] * 3, 1800)
    second("plants").observe([(0, (1,))], 1)
    found = values(workers[0].reading(), workers[1].reading())
    assert (found["mean", "birds"], found["count", "birds"]) == (0.4, 1000)
    assert ("mean", "plants") not in found


def test_a_repeated_image_keeps_one_row_and_the_others_go_stale():
    recent = Recent()
    recent.observe([(key, ()) for key in range(300)], 300)
    recent.observe([("probe", ())] * 9999, 9999)
    assert len(recent.rows) == 301
    recent.observe([("probe", ())], 1)
    assert list(recent.rows) == ["probe"]
