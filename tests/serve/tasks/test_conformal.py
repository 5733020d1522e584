import numpy as np
import pytest

from ap2serve.bundle.files import resolve
from ap2serve.bundle.image_manifest import Calibration
from ap2serve.errors import OptionError
from ap2serve.inference.options import parse_options
from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import Classification, class_scores

MANIFEST = open_bundle(resolve("fashion-mnist")).manifest


def prediction_sets(manifest, method, probabilities, **options):
    return Classification(manifest).sets(probabilities, method, parse_options(options.items()))


def fitted_to(scores):
    calibration = Calibration(temperatures={"ap2": 1}, conformal_scores={"ap2": sorted(scores)})
    return MANIFEST.model_copy(update={"calibration": calibration})


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.95, 0.99])
def test_coverage_over_repeated_splits_even_for_an_overconfident_model(coverage):
    random = np.random.default_rng(0)
    truth = random.dirichlet([0.15] * 6, 3000)
    labels = (truth.cumsum(1) > random.random((3000, 1))).argmax(1)
    probabilities = truth**2 / (truth**2).sum(1, keepdims=True)
    scores = class_scores(probabilities)[np.arange(3000), labels]
    covered = []
    for _ in range(300):
        fit, test = np.split(random.permutation(3000), [250])
        sets = prediction_sets(fitted_to(scores[fit]), "ap2", probabilities[test], coverage=coverage)
        assert sets.any(1).all()
        covered.append(sets[np.arange(len(test)), labels[test]].mean())
    accuracy = np.mean(probabilities.argmax(1) == labels)
    assert coverage <= np.mean(covered) <= max(coverage, accuracy) + 0.01


def test_19_images_support_exactly_95_percent():
    manifest, probabilities = fitted_to([0.0] * 18 + [0.75]), np.array([[0.6, 0.3, 0.1]])
    assert prediction_sets(manifest, "ap2", probabilities).tolist() == [[True, True, False]]
    with pytest.raises(OptionError, match=r"19 held-out images .* at most 0\.95"):
        prediction_sets(manifest, "ap2", probabilities, coverage=0.951)


@pytest.mark.parametrize(
    ("images", "method", "options"),
    [
        (18, "ap2", {}),
        (99, "mc-10", {}),
        (99, "ap2", {"calibration": "none"}),
        (99, "ap2", {"input_variance": 0.1}),
    ],
)
def test_an_unfitted_promise_is_null_unless_it_was_asked_for(images, method, options):
    arguments = fitted_to([0.0] * images), method, np.array([[0.6, 0.4]])
    assert prediction_sets(*arguments, **options) is None
    with pytest.raises(OptionError, match="cannot be kept"):
        prediction_sets(*arguments, coverage=0.95, **options)
