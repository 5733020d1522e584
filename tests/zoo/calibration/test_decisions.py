import numpy as np
import pytest
from scipy.stats import binom
from sklearn.metrics import roc_auc_score

from ap2zoo.calibration.decisions import Outcomes, certify
from ap2zoo.calibration.statistics import Ranking, upper_bounds


def drawn(random, count, chance_of_error, **others):
    """Doubts are uniform from 0 to 1."""
    doubts = random.random(count)
    further = {name: other(doubts) for name, other in others.items()}
    wrong = random.random(count) < chance_of_error(doubts)
    return Outcomes({"confidence": doubts, **further}, wrong, np.ones(count, bool))


def test_the_bounds_are_clopper_and_pearsons():
    errors, counts = np.array([[0, 0, 1, 5, 400, 3000, 6], [299, 1, 100, 5000, 2400, 8000, 7]])
    assert binom.cdf(errors, counts, upper_bounds(errors, counts)) == pytest.approx(0.05)
    assert upper_bounds(np.array([0, 7]), np.array([0, 7])).tolist() == [1, 1]


def test_the_auroc_and_its_error_agree_with_sklearn_and_with_repetition():
    random, rankings = np.random.default_rng(0), []
    for _ in range(400):
        found = drawn(random, 400, lambda doubts: doubts**3)
        tied = found.doubts["confidence"].round(1)
        rankings.append(Ranking.of(tied, found.wrong))
    assert rankings[-1].auroc == pytest.approx(roc_auc_score(found.wrong, tied))
    spread = np.std([ranking.auroc for ranking in rankings])
    assert np.mean([ranking.standard_error for ranking in rankings]) == pytest.approx(spread, 0.1)


@pytest.mark.parametrize(
    ("chance_of_error", "rate_below", "least_accepted"),
    [
        (lambda doubts: 0.3 * doubts**2, lambda limit: 0.1 * limit**2, 0.5),
        (lambda doubts: 0.0501 + 0 * doubts, lambda limit: 0.0501, 0),  # every threshold just fails
        (lambda doubts: 0.11 * (1 - doubts), lambda limit: 0.11 * (1 - limit / 2), 0),  # the surest are worst
    ],
)
def test_the_promise_is_seldom_broken(chance_of_error, rate_below, least_accepted):
    random = np.random.default_rng(0)
    rules = (
        certify(drawn(random, 900, chance_of_error), drawn(random, 600, chance_of_error)) for _ in range(200)
    )
    limits = [rule.threshold(0.05) for rule in rules]
    assert np.mean([limit is not None and rate_below(limit) > 0.05 for limit in limits]) <= 0.05
    assert np.median([limit or 0 for limit in limits]) >= least_accepted


def as_confidence(found):
    """With the model's own chance of an error as its doubt, which is all that can guide a rule with no fitting part."""
    return found._replace(doubts={"confidence": np.log(0.3 * found.doubts["confidence"] ** 20 + 1e-9)})


@pytest.mark.parametrize(
    ("chance_of_error", "least_accepted"),
    [(lambda doubts: 0.3 * doubts**20, 0.93), (lambda doubts: 0.0201 + 0 * doubts, 0)],
)
def test_three_hundred_trials_alone_certify_two_percent(chance_of_error, least_accepted):
    random, fresh = np.random.default_rng(0), np.linspace(0, 1, 2000)
    doubts = as_confidence(Outcomes({"confidence": fresh}, None, None)).doubts["confidence"]
    rules = (certify(None, as_confidence(drawn(random, 300, chance_of_error))) for _ in range(200))
    accepted = [fresh[doubts <= (rule.threshold(0.02) or -np.inf)] for rule in rules]
    assert np.mean([chance_of_error(some).sum() > 0.02 * len(some) for some in accepted]) <= 0.05
    assert np.median([len(some) for some in accepted]) >= least_accepted * len(fresh)


def test_with_no_fitting_part_the_labels_choose_nothing():
    found = as_confidence(drawn(np.random.default_rng(0), 300, np.square))
    assert certify(None, found).thresholds == certify(None, found._replace(wrong=~found.wrong)).thresholds
    assert certify(None, found._replace(familiar=np.zeros(300, bool))).threshold(0.999) is None


def test_held_out_images_choose_nothing():
    random = np.random.default_rng(0)
    fitting = drawn(random, 500, lambda doubts: doubts / 2)
    one, other = (certify(fitting, drawn(random, 300, chance)) for chance in (np.square, np.sqrt))
    assert (one.score, one.thresholds) == (other.score, other.thresholds)
    assert one.max_errors != other.max_errors


def test_unfamiliar_images_do_not_count_towards_a_certificate():
    found = drawn(np.random.default_rng(0), 1000, lambda doubts: 0 * doubts)
    assert certify(found, found).lowest_max_error == 0.003
    assert certify(found, found._replace(familiar=np.arange(1000) < 59)).lowest_max_error == 0.04951
    assert certify(found, found._replace(familiar=np.zeros(1000, bool))).threshold(0.999) is None


def test_tied_images_go_together_whatever_their_rounding():
    doubts, wrong = np.repeat([0.123456, 0.5], 500), np.arange(1000) >= 900
    tied = Outcomes({"confidence": doubts}, wrong, np.ones(1000, bool))
    jittered = tied._replace(doubts={"confidence": doubts + np.random.default_rng(0).normal(0, 1e-5, 1000)})
    rule = certify(tied, jittered)
    assert (rule.accepted, rule.errors) == ([500, 1000], [0, 100])


@pytest.mark.parametrize(
    ("count", "blur", "chosen"), [(3000, 0.3, "entropy"), (3000, 0.01, "confidence"), (40, 0.3, "confidence")]
)
def test_another_score_is_chosen_only_where_it_clearly_wins(count, blur, chosen):
    random = np.random.default_rng(0)
    found = drawn(random, count, lambda doubts: doubts**3, entropy=lambda doubts: doubts.copy())
    found.doubts["confidence"] += random.normal(0, blur, count)
    assert certify(found, found).score == chosen
