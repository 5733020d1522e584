import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax
from scipy.stats import entropy

from ap2serve import Ap2Error, Predictor, Reply
from tests.serve.decisive import RELEASED
from tests.serve.helpers import SAMPLE_FILES, SAMPLES, assert_same_answer, copy_bundle, encoded


def test_every_kind_of_source(predictor, expected):
    path = SAMPLE_FILES[0]
    with Image.open(path) as image:
        sources = [path, str(path), SAMPLES[0], image, np.asarray(image)]
        reply = predictor.predict(iter(sources))
        alone = [predictor.predict(source).predictions[0] for source in sources]
    assert isinstance(reply, Reply)
    assert [p.name for p in reply.predictions] == [str(path), str(path), "image-2", "image-3", "image-4"]
    for prediction in [*reply.predictions, *alone]:
        assert_same_answer(prediction.model_dump(), expected[0])


def test_more_images_than_a_batch_keep_their_order(predictor, expected):
    order = np.random.default_rng(0).integers(len(SAMPLES), size=70)
    for prediction, k in zip(predictor.predict([SAMPLES[k] for k in order]).predictions, order, strict=True):
        assert_same_answer(prediction.model_dump(), expected[k])


def test_fields_describe_one_distribution(predictor):
    for main in predictor.predict(SAMPLES, compare="ap1,mc-20").predictions:
        for each in (main, *main.comparisons.values()):
            assert sum(each.probabilities) == pytest.approx(1, abs=1e-5)
            assert (
                each.label
                == predictor.classes[np.argmax(each.probabilities)]
                == predictor.classes[each.class_index]
            )
            assert each.confidence == max(each.probabilities)
            assert each.entropy == pytest.approx(entropy(each.probabilities), abs=1e-4)
            assert each.name == main.name
        plain = main.comparisons["ap1"]
        assert main.comparisons["mc-20"].novelty == plain.novelty
        assert plain.variances is plain.logit_variances is plain.mutual_information is None
        np.testing.assert_allclose(plain.probabilities, softmax(plain.logit_means), atol=1e-5)


def test_top_k_is_a_sorted_part_of_the_full_lists(predictor, expected):
    top = predictor.predict(SAMPLES[0], top_k=3).predictions[0]
    assert top.class_indices == np.argsort(expected[0]["probabilities"])[::-1][:3].tolist()
    for field in ("probabilities", "variances", "logit_means", "logit_variances"):
        assert getattr(top, field) == [expected[0][field][k] for k in top.class_indices]
    assert len(predictor.predict(SAMPLES[0], top_k=10**30).predictions[0].class_indices) == 10


def test_sets_grow_with_coverage_and_list_the_likeliest_first(predictor):
    blend = Image.blend(Image.open(SAMPLE_FILES[0]), Image.open(SAMPLE_FILES[2]), 0.5)
    small, large = (predictor.predict(blend, coverage=c, top_k=10).predictions[0] for c in (0.5, 0.995))
    assert small.prediction_set == [small.label]
    assert len(large.prediction_set) > 1
    assert (
        large.prediction_set
        == [predictor.classes[k] for k in large.class_indices][: len(large.prediction_set)]
    )


def test_only_a_coverage_that_was_asked_for_is_an_error(predictor):
    assert predictor.predict(SAMPLES[0], calibration="none").predictions[0].prediction_set is None
    with pytest.raises(Ap2Error, match="cannot be kept"):
        predictor.predict(SAMPLES[0], calibration="none", coverage=0.9)


def test_the_named_seed_repeats_an_answer(predictor):
    first, second = (predictor.predict(SAMPLES[0], method="mc-5") for _ in range(2))
    assert first.predictions != second.predictions
    assert (
        predictor.predict(SAMPLES[0], method="mc-5", seed=first.options.seed).predictions == first.predictions
    )


def test_format_1_gives_every_method_the_same_novelty():
    predictor = Predictor.load(RELEASED, threads=1)
    replies = [predictor.predict(SAMPLES[0], method=method) for method in ("ap1", "ap2", "mc-5")]
    assert len({reply.predictions[0].novelty for reply in replies}) == 1


@pytest.mark.parametrize("method", ["ap1", "ap2", "mc-5"])
def test_every_method_flags_noise_and_spares_a_sample(predictor, method):
    noise = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)
    reply = predictor.predict([noise, SAMPLES[0]], method=method)
    assert [prediction.unfamiliar for prediction in reply.predictions] == [True, False]


def test_errors_point_to_the_image(predictor):
    with pytest.raises(Ap2Error, match="image-1") as caught:
        predictor.predict([SAMPLES[0], b"not an image"])
    assert caught.value.index == 1
    with pytest.raises(Ap2Error, match="no images"):
        predictor.predict([])


def test_a_folder_of_versions(tmp_path):
    for version in ("2", "10"):
        copy_bundle(tmp_path / version)
    assert Predictor.load(tmp_path, threads=1).predict(SAMPLES[0]).version == "10"


def test_a_pickled_predictor_keeps_its_model_and_limits_in_another_process():
    predictor = Predictor.load("mnist", version=2, threads=1, max_megapixels=0.01)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert (
            pool.submit(predictor.predict, SAMPLES[0]).result().predictions
            == predictor.predict(SAMPLES[0]).predictions
        )
        with pytest.raises(Ap2Error) as refusal:
            pool.submit(predictor.predict, [SAMPLES[0], encoded(Image.new("L", (200, 200)))]).result()
    assert (refusal.value.code, refusal.value.index) == ("image_too_large", 1)
