"""The built-in model's methods against each other."""

from functools import partial

import numpy as np
import pytest
from scipy import special, stats

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.bundle.files import resolve
from ap2serve.images.loading import load_picture
from ap2serve.inference import sampling
from ap2serve.inference.runtime import Runtime
from ap2serve.inference.sampling import Cancelled
from ap2serve.promises.scores import Scores
from ap2serve.tasks import open_bundle

BUNDLE = open_bundle(resolve("fashion-mnist"))
PREPROCESSING = BUNDLE.manifest.preprocessing
INPUTS = PREPROCESSING.normalise(
    np.stack([load_picture(png, PREPROCESSING).pixels for png in BUNDLE.samples().values()])
)


@pytest.fixture(scope="module")
def runtime():
    return Runtime(BUNDLE, choose_device("cpu", 1))


@pytest.mark.parametrize("input_variance", [0, 0.01])
@pytest.mark.parametrize("method", ["ap1", "ap2", "mc-3", "mc-45"])
def test_an_answer_does_not_depend_on_the_batch(runtime, method, input_variance):
    options = {"seed": 5, "input_variance": input_variance}
    alone, together = (
        runtime.run(INPUTS[1:2], method, **options),
        runtime.run(INPUTS[::-1].copy(), method, **options),
    )
    for name, values in vars(alone).items():
        if values is not None:
            np.testing.assert_allclose(
                getattr(together, name)[-2], values[0], atol=1e-5, rtol=1e-5, err_msg=name
            )


def test_samples_differ_with_the_seed_but_not_with_the_chunks(runtime, monkeypatch):
    first = runtime.run(INPUTS[:1], "mc-50", seed=1)
    assert np.abs(runtime.run(INPUTS[:1], "mc-50", seed=2).logit_means - first.logit_means).max() > 0.01
    monkeypatch.setattr(sampling, "_MAX_CHUNK_ROWS", 7)
    np.testing.assert_allclose(runtime.run(INPUTS[:1], "mc-50", seed=1).variances, first.variances, atol=1e-7)


@pytest.mark.parametrize("input_variance", [0, 0.01])
def test_one_pass_is_closer_to_many_samples_than_30_samples_are(runtime, input_variance):
    run = partial(runtime.run, INPUTS, calibration="variance", input_variance=input_variance)
    truth = run("mc-400")

    def errors(scores):
        stds = np.abs(np.sqrt(scores.variances) - np.sqrt(truth.variances))
        logit_stds = np.abs(np.sqrt(scores.logit_variances) - np.sqrt(truth.logit_variances))
        return special.rel_entr(truth.probabilities, scores.probabilities).sum(), stds.sum(), logit_stds.sum()

    np.testing.assert_array_less(
        errors(run("ap2")), np.mean([errors(run("mc-30", seed=s)) for s in range(1, 6)], 0)
    )


@pytest.mark.parametrize("method", ["ap1", "ap2", "mc-5"])
def test_the_temperature_divides_the_logits(runtime, method):
    temperature = BUNDLE.manifest.calibration.temperatures[method.partition("-")[0]]
    full, without = (runtime.run(INPUTS, method, calibration=level) for level in ("full", "variance"))
    np.testing.assert_allclose(full.logit_means * temperature, without.logit_means, atol=1e-4)
    np.testing.assert_allclose(full.entropy, stats.entropy(full.probabilities, axis=1), atol=1e-5)
    if method != "ap1":
        np.testing.assert_allclose(full.logit_variances * temperature**2, without.logit_variances, rtol=1e-4)


def test_the_tally_equals_the_statistics_of_all_samples(runtime):
    logits = np.random.default_rng(0).normal(0, 3, (2, 30, 4))
    tallied = runtime.task.tally(np.split(logits, [7, 20], axis=1))
    scores, samples = Scores(**tallied), special.softmax(logits, 2)
    np.testing.assert_allclose([scores.variances, scores.logit_variances], [samples.var(1), logits.var(1)])
    information = stats.entropy(samples.mean(1), axis=1) - stats.entropy(samples, axis=2).mean(1)
    np.testing.assert_allclose(scores.mutual_information, information)


def test_blank_inverted_and_noise_images_are_unfamiliar(runtime):
    shirt = load_picture(BUNDLE.samples()["sample-0.png"], PREPROCESSING).pixels
    noise = np.random.default_rng(0).integers(256, size=shirt.shape, dtype=np.uint8)
    strange = np.stack([0 * shirt, 0 * shirt + 128, 0 * shirt + 255, 255 - shirt, noise])
    assert runtime.run(PREPROCESSING.normalise(strange), "ap2").novelty.min() > 0.99
    assert runtime.run(INPUTS[:1] * 1e20, "ap2").novelty == 1
    assert np.median(runtime.run(INPUTS, "ap2").novelty) < 0.9


def test_novelty_interpolates_between_the_familiar_distances(runtime):
    graph = Session(BUNDLE.graph("ap2"), runtime.device)
    distances = graph.run({"input": INPUTS, "temperature": np.ones(1, np.float32)})[-1]
    quantiles = BUNDLE.manifest.calibration.novelty_quantiles
    expected = np.interp(distances, quantiles, np.linspace(0, 1, len(quantiles)))
    np.testing.assert_allclose(runtime.run(INPUTS, "ap2").novelty, expected, atol=1e-9)


def test_sampling_stops_when_cancelled(runtime):
    answers = iter([False, False, True])
    with pytest.raises(Cancelled):
        runtime.run(INPUTS[:1], "mc-100000000", cancelled=lambda: next(answers))
