"""The training loop: epochs, checkpoints and reports."""

import hashlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.text import counted
from ap2zoo.data.images import Pixels
from ap2zoo.errors import ModelError
from ap2zoo.ir.network import Network
from ap2zoo.likelihood import Likelihood
from ap2zoo.passes.noise import last_layer
from ap2zoo.training.checkpoints import Best, Checkpoint
from ap2zoo.training.learner import Learner
from ap2zoo.training.optimisers import schedule
from ap2zoo.training.preparation import Prepared
from ap2zoo.training.recipe import Recipe
from ap2zoo.training.search import best_rate, trial_loss

log = logging.getLogger(__name__)

_CHECKPOINT_EVERY_S = 60
_FEW_STEPS = 200
_EPOCH_REPORT = "%s: training loss %.3f; validation accuracy %.1f%%, loss %.3f"
_MOST_REPORTS = 50  # on a GPU, validating and saving after every epoch would cost a good part of the run


class Progress(NamedTuple):
    epoch: int  # how many are done
    peak_learning_rate: float
    training_loss: float
    validation_accuracy: float
    validation_nll: float


def train(
    prepared: Prepared,
    recipe: Recipe,
    likelihood: Likelihood,
    checkpoints: Path,
    device: str = "cpu",
    *,
    compiled: bool = False,
    keep_best: bool = False,
    report: Callable[[Progress], None] = lambda progress: None,
) -> Network:
    """Returns the last epoch's weights, or with `keep_best` those that did best on the validation images."""
    learner = Learner(prepared, recipe, likelihood, device, compiled)
    backbone = _backbone_digest(prepared.network) if recipe.pretrained else ""
    checkpoint = Checkpoint(checkpoints, recipe, _digest(prepared.training, prepared.preprocessing), backbone)
    epochs, steps = recipe.all_epochs, learner.steps_per_epoch
    if not recipe.pretrained and epochs * steps < _FEW_STEPS:
        advice = "Raise --epochs, lower --batch-size, or start from a pretrained --arch timm/NAME."
        log.warning(
            "Training takes only %s, too few to learn much. %s", counted(epochs * steps, "step"), advice
        )
    done, peak, best = checkpoint.restore(learner.weights, learner.optimiser)
    if done:
        log.info("Resuming from %s at step %d of %d", checkpoint.path, done, epochs * steps)
    elif recipe.search_epochs:
        peak = best_rate(partial(trial_loss, learner, recipe.search_epochs), peak)
        log.info("Chose the learning rate %.3g", peak)
    saved_at = time.monotonic()
    for epoch in range(done // steps, epochs):
        mode, first = recipe.mode_in(epoch), done % steps
        title = f"Epoch {epoch + 1}/{epochs} ({'no' if mode == 'none' else mode} dropout)"
        reported = (epochs - 1 - epoch) % math.ceil(epochs / _MOST_REPORTS) == 0
        losses = []
        for rows in tqdm(
            learner.batches(epoch)[first:], title, steps, leave=False, disable=None, initial=first
        ):
            losses.append(learner.step(done, rows, peak * schedule(recipe, done, steps)))
            done += 1
            # An epoch is judged before it is saved, or a run that resumes after it would pass it over.
            judged = reported and done % steps == 0
            if judged:
                loss, (accuracy, nll, calibrated) = _finite_mean(losses), learner.validate(mode == "analytic")
                log.info(_EPOCH_REPORT, title, loss, 100 * accuracy, calibrated)
                report(Progress(epoch + 1, peak, loss, accuracy, nll))
                if best is None or calibrated <= best.loss:
                    best = Best(epoch + 1, calibrated, learner.snapshot())
            if judged or time.monotonic() - saved_at > _CHECKPOINT_EVERY_S:
                _finite_mean(losses)
                checkpoint.save(done, peak, learner.weights, learner.optimiser, best)
                saved_at = time.monotonic()
    if not (keep_best and best):
        return learner.result()
    log.info("Keeping epoch %d, which has the lowest validation loss", best.epoch)
    return learner.result(best.weights)


def _finite_mean(losses: list[Tensor]) -> float:
    loss = float(torch.stack(losses).mean())
    if not math.isfinite(loss):
        raise ModelError("Training diverged: the loss is no longer finite. Lower --learning-rate.")
    return loss


def _backbone_digest(network: Network) -> str:
    """Without the new classifier, whose random weights can differ from one machine to another."""
    digest = hashlib.sha256()
    for key in sorted(network.weights.keys() - last_layer(network).weights.values()):
        digest.update(network.weights[key].numpy(force=True).tobytes())
    return digest.hexdigest()


def _digest(data: Pixels, preprocessing: Preprocessing) -> str:
    digest = hashlib.sha256()
    for picture in data.values:
        digest.update(picture.tobytes())
    digest.update(np.asarray(data.labels, "<i8").tobytes())
    digest.update(np.array([preprocessing.mean, preprocessing.std], "<f8").tobytes())
    return digest.hexdigest()
