import numpy as np
import pytest
from scipy import stats

from ap2serve.review.audits import Check, checks, interval, is_broken


@pytest.mark.parametrize(("events", "trials"), [(0, 1), (0, 300), (3, 200), (500, 1000), (40, 40)])
def test_an_interval_ends_where_the_mixture_is_twenty_times_as_likely(events, trials):
    low, high = interval(events, trials)
    assert low <= events / trials <= high
    assert (low == 0, high == 1) == (events == 0, events == trials)
    for end in {low, high} - {0, 1}:
        ratio = stats.betabinom.pmf(events, trials, 0.5, 0.5) / stats.binom.pmf(events, trials, end)
        assert ratio == pytest.approx(20, rel=1e-3)


def test_a_long_sound_period_neither_stops_a_model_nor_shields_it():
    rng = np.random.default_rng(0)
    sound = rng.random(2000) < 0.02
    assert not any(is_broken(sound[i::-1], 0.02) for i in np.flatnonzero(sound))
    one_in_ten = [1, *[0] * 9] * 15
    assert is_broken([*one_in_ten, *[0] * 4000], 0.02)
    assert not is_broken(one_in_ten, 0.1)


def test_a_miss_is_counted_among_all_images_of_its_class():
    promises = {"max_error": 0.02, "max_miss": {"crack": 0.05}}
    assert list(checks(promises, False, "fine", "crack"))[1:] == [Check("miss", "crack", 0.05, 0)]
    assert list(checks(promises, True, "crack", "fine"))[1:] == [Check("error", "", 0.02, 1)]
    assert [check.event for check in checks(promises, True, "fine", "crack")] == [1, 1, 1]
