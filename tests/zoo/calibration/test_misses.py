"""`max_miss`, from calibration's own code to the served rule, on made-up answers whose true rates are known."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binom

from ap2serve.bundle.image_manifest import Calibration
from ap2serve.errors import OptionError
from ap2serve.inference.options import parse_options
from ap2serve.promises.binomial import allowed_events, lower_tails
from ap2serve.promises.conformal import class_scores
from ap2serve.promises.misses import items_for
from ap2serve.promises.scores import Scores
from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import Classification
from ap2zoo.calibration.decisions import Outcomes, certify
from tests.serve.helpers import BUNDLE

MANIFEST = open_bundle(BUNDLE).manifest


def answers(random, count, mix, apart):
    labels = random.choice(len(mix), count, p=mix)
    logits = apart * (random.normal(size=(count, len(mix))) + apart * np.eye(len(mix))[labels])
    scores = Scores(softmax(logits, 1), logits, np.zeros(count), novelty=np.zeros(count))
    return SimpleNamespace(scores=scores, labels=labels, wrong=logits.argmax(1) != labels)


def served(scores, labels):
    own = class_scores(scores.probabilities)[np.arange(len(labels)), labels]
    calibration = Calibration(
        temperatures={"ap2": 1},
        conformal_scores={"ap2": np.sort(own).tolist()},
        conformal_classes={"ap2": labels[own.argsort()].tolist()},
        decisions={"ap2": certify(None, Outcomes.of(scores, labels))},
    )
    classes = list("abcde"[: scores.probabilities.shape[1]])
    return Classification(MANIFEST.model_copy(update={"classes": classes, "calibration": calibration}))


def test_the_tests_are_the_binomials():
    happened = np.random.default_rng(0).random(3000) < 0.05
    happened[:2] = True
    wanted = binom.cdf(np.append(0, happened.cumsum()), np.arange(3001), 0.06)
    assert lower_tails(happened, 0.06) == pytest.approx(wanted, abs=1e-9)
    for trials in (0, 28, 29, 51, 8000):
        assert (
            allowed_events(trials, 0.1, 0.05) == (binom.cdf(np.arange(trials), trials, 0.1) <= 0.05).sum() - 1
        )
    assert [items_for(rate) for rate in (0.1, 0.05, 0.01)] == [29, 59, 299]


@pytest.mark.parametrize(
    ("mix", "max_miss", "max_error", "least_accepted"),
    [
        ([0.8, 0.2], {"b": 0.1}, None, 0.7),
        ([0.25] * 4, dict.fromkeys("abcd", 0.15), None, 0.7),
        ([0.4, 0.3, 0.1, 0.1, 0.1], {"a": 0.08, "b": 0.08}, 0.1, 0.55),
    ],
)
def test_all_of_a_request_s_promises_hold_together(mix, max_miss, max_error, least_accepted):
    random = np.random.default_rng(0)
    # Without max_error, the traffic may have any mix of classes.
    fresh = answers(random, 6000, mix if max_error else mix[::-1], 2.2)
    options = parse_options([("max_miss", max_miss), ("max_error", max_error)])
    broken, shares = 0, []
    for _ in range(80):
        trials = answers(random, 300, mix, 2.2)
        try:
            accepted = served(trials.scores, trials.labels).acceptance("ap2", options)(fresh.scores)
        except OptionError:
            accepted = np.zeros(len(fresh.labels), bool)
        errors = accepted & fresh.wrong
        missed = [
            errors[fresh.labels == "abcde".index(name)].mean() > rate for name, rate in max_miss.items()
        ]
        broken += any(missed) or errors.sum() > (max_error or 1) * accepted.sum()
        shares.append(accepted.mean())
    assert broken <= 6 and np.median(shares) >= least_accepted


def test_reviewing_more_can_raise_the_error_among_the_rest():
    """max_miss sends the right answers "a" to review, and the wrong answers "c" stay."""
    probabilities = np.repeat([[0.98, 0.02, 0], [0.98, 0.02, 0], [0, 0, 1], [0, 0, 1]], [860, 40, 80, 20], 0)
    labels = np.repeat([0, 1, 2, 0], [860, 40, 80, 20])
    scores = Scores(probabilities, probabilities, np.zeros(1000), novelty=np.zeros(1000))
    task, promises = served(scores, labels), [("max_miss", "b:0.1"), ("max_error", 0.1)]
    alone = [task.acceptance("ap2", parse_options([promise]))(scores).sum() for promise in promises]
    assert alone == [100, 1000]
    with pytest.raises(OptionError, match="too often wrong"):
        task.check_options(parse_options(promises))
