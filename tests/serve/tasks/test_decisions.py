import csv
import io
import re

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import beta

from ap2serve import Predictor
from ap2serve.cli import main
from ap2serve.errors import BundleError, OptionError
from ap2serve.promises.decisions import DecisionRule
from ap2serve.promises.doubts import all_doubts
from ap2serve.promises.scores import Scores
from tests.serve.decisive import CLASSES, LEAST_CONFIDENCE, RELEASED, RULE, decisive_bundle
from tests.serve.helpers import SAMPLE_FILES, SAMPLES

NOISE = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return decisive_bundle(tmp_path_factory.mktemp("decisive") / "1")


@pytest.fixture(scope="module")
def decisive(bundle):
    return Predictor.load(bundle, device="cpu", threads=1)


@pytest.mark.parametrize(("asked", "certified"), [(0.01, 0.01), (0.0499999, 0.01), (0.05, 0.05), (0.9, 0.2)])
def test_the_loosest_certified_threshold_decides(decisive, asked, certified):
    found = decisive.predict([*SAMPLES, NOISE], max_error=asked).predictions
    wanted = [p.confidence >= LEAST_CONFIDENCE[certified] and not p.unfamiliar for p in found]
    assert [p.decision for p in found] == ["accept" if sure else "review" for sure in wanted]
    assert any(wanted) and found[-1].unfamiliar


def test_there_is_no_decision_unasked_or_for_a_compared_method_without_a_certificate(decisive):
    assert decisive.predict(SAMPLES[1]).predictions[0].decision is None
    (found,) = decisive.predict(SAMPLES[1], max_error=0.01, compare="ap1,mc-2").predictions
    assert [found.decision, *(other.decision for other in found.comparisons.values())] == [
        "accept",
        None,
        None,
    ]


@pytest.mark.parametrize(
    "promise", [{"max_error": 0.05}, {"max_miss": "Coat:0.2"}, {"coverage_per_class": True}]
)
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "mc-10"}, "not for mc-10"),
        ({"calibration": "variance"}, "calibration=full"),
        ({"input_variance": 0.01}, "no input noise"),
    ],
)
def test_what_was_not_fitted_is_refused(decisive, promise, options, words):
    with pytest.raises(OptionError, match=words):
        decisive.predict(SAMPLES[0], **promise, **options)


def test_an_older_bundle_says_to_calibrate():
    older = Predictor.load(RELEASED, device="cpu", threads=1)
    for promise in ({"max_error": 0.05}, {"max_miss": "Coat:0.2"}, {"coverage_per_class": True}):
        with pytest.raises(OptionError, match="Run `ap2 calibrate`"):
            older.predict(SAMPLES[0], **promise)


def test_max_miss_accepts_its_class_and_what_is_surely_not_of_it(decisive):
    found = decisive.predict([*SAMPLES, NOISE], max_miss={"Shirt": 0.15}).predictions
    safe = [p.label == "Shirt" or p.probabilities[CLASSES.index("Shirt")] < 0.001 for p in found[:-1]]
    assert [p.decision == "accept" for p in found] == [*safe, False] and not all(safe)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"max_miss": "Shirt:0.1"},
            r"19 items of that class, enough for 0\.14587 .* take 29, or about 154 in",
        ),
        ({"max_miss": "Shirt:0.15,Coat:0.5"}, r"other promises\. It would take 23,"),
        ({"max_miss": "Shirt:5e-324"}, "It would take"),
        ({"max_miss": "shirt:0.5"}, "no class 'shirt'"),
        ({"max_miss": "Shirt:0.5", "max_error": 0.2}, "together.*Run `ap2 calibrate`"),
    ],
)
def test_a_max_miss_that_cannot_be_kept_says_what_would_do(decisive, options, words):
    with pytest.raises(OptionError, match=words):
        decisive.predict(SAMPLES[0], **options)


def test_a_rate_too_low_is_refused_with_the_lowest(decisive):
    with pytest.raises(OptionError, match=r"1,000 calibration images certify 0\.01 at the lowest") as refusal:
        decisive.predict(SAMPLES[0], max_error=0.005)
    assert refusal.value.code == "max_error_unavailable"


@pytest.mark.parametrize(("errors", "max_error"), [(0, 0.005), (0, 0.0001), (1, 0.01), (3, 0.015)])
def test_the_number_of_images_that_would_do_agrees_with_the_exact_bound(errors, max_error):
    advice = DecisionRule(**RULE | {"errors": [errors, 10, 65]}).shortfall(max_error)
    growth = int(re.search(r"about ([\d,]+\d)", advice)[1].replace(",", "")) / RULE["images"]
    enough, too_few = (beta.ppf(0.95, g * errors + 1, g * (299 - errors)) for g in (growth, 0.8 * growth))
    assert enough <= 1.01 * max_error < too_few
    assert ("at most 20,000" in advice) == (growth > 20)


def test_more_images_are_not_promised_to_mend_a_poor_model():
    assert "better model" in DecisionRule(**RULE | {"errors": [9, 10, 65]}).shortfall(0.02)


def test_a_missing_number_is_never_accepted():
    probabilities = np.array([[1, 0], [1, 0], [np.nan, np.nan]], np.float32)
    scores = Scores(probabilities, probabilities, np.zeros(3), novelty=np.array([0, np.nan, 0]))
    assert DecisionRule(**RULE).accepts(scores, 0.2).tolist() == [True, False, False]
    assert not DecisionRule(**RULE).accepts(scores, 0.001).any()
    assert not DecisionRule(**RULE | {"score": "variance"}).accepts(scores, 0.2).any()


def test_the_scores_keep_their_meaning():
    def one(*values):
        return np.array([values], np.float32)

    scores = Scores(
        one(1e-12, 1, 3e-12), one(-2, 6, 2), one(0.5)[0], one(0.1, 0.01, 0.2), one(55, 9, 7), one(0.25)[0]
    )
    expected = {
        "confidence": np.log(4e-12),
        "entropy": np.log(0.5),
        "variance": np.log(0.01),
        "mutual_information": np.log(0.25),
        "logit_margin": -1,
        "normalised_logit_2": -100 / 2**0.5,
        "normalised_logit_4": -100 / 2**0.25,
    }
    assert {name: doubt[0] for name, doubt in all_doubts(scores).items()} == pytest.approx(expected, 1e-5)


def test_each_class_has_its_own_threshold_and_a_scarce_one_is_in_every_set(decisive):
    found = decisive.predict(SAMPLES, coverage_per_class=True).predictions
    likely_shirts = [p.probabilities[CLASSES.index("Shirt")] >= 0.001 for p in found]
    for prediction, shirt in zip(found, likely_shirts, strict=True):
        assert set(prediction.prediction_set) == {prediction.label, "Bag", *["Shirt"] * shirt}
    assert 1 < sum(likely_shirts) < len(found)
    (beyond,) = decisive.predict(SAMPLES[1], coverage_per_class=True, coverage=0.9999).predictions
    assert len(beyond.prediction_set) == len(CLASSES)


@pytest.mark.parametrize(
    "changes",
    [
        {"decisions": {"ap2": RULE | {"max_errors": [0.05, 0.01, 0.2]}}},
        {"decisions": {"ap2": RULE | {"thresholds": [0.0]}}},
        {"decisions": {"ap2": RULE | {"score": "luck"}}},
        {"conformal_classes": {"ap2": [0]}},
        {"conformal_classes": {"ap2": [10] * 189}},
    ],
)
def test_a_damaged_fit_is_refused_at_load(tmp_path, changes):
    with pytest.raises(BundleError, match="is invalid at"):
        Predictor.load(decisive_bundle(tmp_path / "1", **changes))


def test_the_command_line_gives_the_same(bundle, decisive):
    def predict(*flags):
        words = ["predict", *map(str, SAMPLE_FILES), "--model", str(bundle), "--threads", "1", *flags]
        return CliRunner().invoke(main, words, catch_exceptions=False).stdout

    wanted = decisive.predict(SAMPLES, max_error=0.01, coverage_per_class=True).predictions
    rows = csv.DictReader(io.StringIO(predict("--max-error=0.01", "--coverage-per-class", "--format=csv")))
    assert [(row["decision"], row["prediction_set"].split("|")) for row in rows] == [
        (p.decision, p.prediction_set) for p in wanted
    ]
    assert re.findall("accept|review", predict("--max-error=0.01")) == [p.decision for p in wanted]
    wanted = decisive.predict(SAMPLES, max_miss={"Shirt": 0.18, "Coat": 0.2}).predictions
    table = predict("--max-miss=Shirt:0.18", "--max-miss=Coat:0.2")
    assert re.findall("accept|review", table) == [p.decision for p in wanted]
