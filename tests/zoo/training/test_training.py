import logging
from functools import partial

import numpy as np
import pytest
import torch

from ap2serve.errors import DataError
from ap2zoo.calibration.parts import divide
from ap2zoo.data.sources import open_data
from ap2zoo.errors import ModelError
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import loop
from ap2zoo.training.augment import augment
from ap2zoo.training.learner import Learner, Validation
from ap2zoo.training.preparation import prepare
from ap2zoo.training.recipe import Recipe
from tests.zoo.shapes import class_folders

RECIPE = Recipe(epochs=1, warm_start_epochs=1, batch_size=16, flip=True, shift=1)


@pytest.fixture(scope="module")
def run(bars_data):
    prepared = prepare(open_data(bars_data), RECIPE)
    training, validation = prepared.training.take(slice(64)), prepared.validation.take(slice(16))

    def weights(folder, keep_best=False, **changes):
        recipe = RECIPE.model_copy(update=changes)
        few = prepared._replace(training=training, validation=validation)
        return loop.train(few, recipe, SOFTMAX, folder, keep_best=keep_best).weights

    return weights


@pytest.mark.parametrize(
    ("killed_at", "changes"), [(2, {}), (5, {}), (5, {"optimiser": "sgd", "search_epochs": 1})]
)
def test_a_killed_run_resumes_to_the_same_weights(run, tmp_path, monkeypatch, caplog, killed_at, changes):
    run = partial(run, **changes)
    unbroken = run(tmp_path / "unbroken")
    step = Learner.step

    def dying(learner, number, *arguments):
        if number == killed_at:
            raise KeyboardInterrupt
        return step(learner, number, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_CHECKPOINT_EVERY_S", 0)
        patch.setattr(Learner, "step", dying)
        run(tmp_path / "killed")
    with caplog.at_level(logging.INFO, "ap2zoo"):
        torch.testing.assert_close(run(tmp_path / "killed"), unbroken, rtol=0, atol=0)
    assert f"at step {killed_at} of 8" in caplog.text


def test_another_seed_is_another_run_with_its_own_checkpoint(run, tmp_path):
    first, second = run(tmp_path), run(tmp_path, seed=1)
    assert not torch.equal(first["classifier.weight"], second["classifier.weight"])
    assert len(list(tmp_path.iterdir())) == 2


def test_a_damaged_checkpoint_is_named_and_kept(run, tmp_path):
    run(tmp_path)
    (checkpoint,) = tmp_path.iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(DataError, match=checkpoint.name):
        run(tmp_path)
    assert checkpoint.stat().st_size == 5000


def test_a_small_set_keeps_enough_for_prediction_sets(tmp_path):
    data = open_data(class_folders(tmp_path / "enough", 200))
    assert len(divide(prepare(data, RECIPE).validation).held_out) >= 19
    with pytest.raises(DataError, match="at least 80"):
        prepare(open_data(class_folders(tmp_path / "few", 60)), RECIPE)


def test_divergence_is_explained(run, tmp_path):
    with pytest.raises(ModelError, match="diverged"):
        run(tmp_path, learning_rate=1e30)


def test_augmentation_reaches_every_shift_and_the_mirror_image():
    pixels = np.zeros((400, 1, 5, 9), np.uint8)
    pixels[:, 0, 2, 1] = 255
    _, _, rows, columns = augment(pixels, True, 1, np.random.default_rng(0)).nonzero()
    assert set(zip(rows, columns, strict=True)) == {(r, c) for r in (1, 2, 3) for c in (0, 1, 2, 6, 7, 8)}


@pytest.mark.parametrize("killed", [False, True])
def test_the_best_epoch_is_kept_even_across_a_kill(run, tmp_path, monkeypatch, killed):
    losses, seen, step = iter([0.9, 0.67, 0.78]), [], Learner.step

    def scripted(learner, analytic):
        seen.append(learner.snapshot())
        return Validation(1.0, 0.0, next(losses))

    def dying(learner, number, *arguments):
        if number == 8:  # the first of the last epoch
            raise KeyboardInterrupt
        return step(learner, number, *arguments)

    monkeypatch.setattr(Learner, "validate", scripted)
    if killed:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Learner, "step", dying)
            run(tmp_path, epochs=2)
    for keep_best, epoch in ((True, 2), (False, 3)):
        kept = run(tmp_path, keep_best, epochs=2)
        torch.testing.assert_close({key: kept[key] for key in seen[0]}, seen[epoch - 1], rtol=0, atol=0)


def test_an_epoch_is_not_blamed_for_what_a_temperature_mends(bars_data):
    recipe = Recipe(width=0.25, batch_size=16)
    prepared = prepare(open_data(bars_data), recipe)
    learner = Learner(prepared, recipe, SOFTMAX, "cpu", False)
    for number, rows in enumerate(learner.batches(0)):
        learner.step(number, rows, 0.01)
    with torch.no_grad():
        verdicts = []
        for _ in range(2):
            verdicts.append(learner.validate(True))
            for role in ("weight", "bias"):
                learner.weights[f"classifier.{role}"] /= 2
    assert verdicts[1].nll != pytest.approx(verdicts[0].nll, rel=0.02)
    assert verdicts[1].calibrated_loss == pytest.approx(verdicts[0].calibrated_loss, rel=1e-4)
