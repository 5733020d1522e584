"""`Ap2CoverageBroken` on simulated calibrations and feedback."""

import pytest

from benchmarks.coverage_alert import share_alerted


@pytest.mark.parametrize(
    ("classes", "images", "per_class"), [(10, 240, True), (50, 20, True), (80, 20, True), (2, 20, False)]
)
@pytest.mark.parametrize("feedback", [100, 100_000])
def test_few_sound_bundles_raise_it(classes, images, per_class, feedback):
    assert share_alerted(classes, images, feedback, per_class=per_class, bundles=300) <= 0.05


def test_a_class_that_is_covered_85_percent_of_the_time_raises_it():
    assert share_alerted(10, 240, 1000, per_class=True, bundles=300, first_misses=0.15) >= 0.8
