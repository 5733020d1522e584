"""The training loop. Each step is seeded by its number, so a resumed run equals an unbroken one."""

import hashlib
import logging
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ap2serve.preprocessing import Preprocessing
from ap2zoo.data.images import Pixels
from ap2zoo.errors import ModelError
from ap2zoo.graph.network import Network
from ap2zoo.graph.run import TorchSampler, run_moments, run_plain
from ap2zoo.moments.base import Moments
from ap2zoo.moments.softmax import log_softmax
from ap2zoo.training.augment import augment
from ap2zoo.training.checkpoints import Checkpoint
from ap2zoo.training.freezing import Features, fast_layout, trained_nodes
from ap2zoo.training.recipe import Recipe

log = logging.getLogger(__name__)

_CHECKPOINT_EVERY_S = 60
_FEW_STEPS = 200
_WARM_UP_SHARE = 0.05
_NEW_CLASSIFIER_PACE = 10  # times the learning rate of pretrained layers
_STATISTICS = ("running_mean", "running_var")


def train(
    network: Network,
    recipe: Recipe,
    preprocessing: Preprocessing,
    training: Pixels,
    validation: Pixels,
    checkpoints: Path,
    device: str = "cpu",
) -> Network:
    """Returns the last epoch's weights. Validation only reports, which leaves it clean for calibration."""
    trained = trained_nodes(network, recipe.tune)
    network, changing, optimiser = _trainable(network, trained, recipe, device)
    features, held_out = (
        Features(network, trained, preprocessing, data.values, device) for data in (training, validation)
    )
    labels = torch.as_tensor(training.labels, device=device)
    class_weights = _balancing(labels, network.output.shape[0]) if recipe.balance else None
    checkpoint = Checkpoint(checkpoints, recipe, _digest(training, preprocessing))
    batch_size = min(recipe.batch_size, len(training))
    steps_per_epoch = len(training) // batch_size
    epochs = recipe.warm_start_epochs + recipe.epochs
    if not recipe.pretrained and epochs * steps_per_epoch < _FEW_STEPS:
        advice = "Raise --epochs, lower --batch-size, or start from a pretrained --arch timm/NAME."
        log.warning(
            "Training takes only %d steps, too few to learn much. %s", epochs * steps_per_epoch, advice
        )
    done = checkpoint.restore(changing, optimiser)
    if done:
        log.info("Resuming from %s at step %d of %d", checkpoint.path, done, epochs * steps_per_epoch)
    saved_at = time.monotonic()
    for epoch in range(done // steps_per_epoch, epochs):
        analytic = recipe.dropout_mode == "analytic" and epoch >= recipe.warm_start_epochs
        title = f"Epoch {epoch + 1}/{epochs} ({'analytic' if analytic else 'standard'} dropout)"
        order = np.random.default_rng([recipe.seed, epoch]).permutation(len(training))
        batches = order[: steps_per_epoch * batch_size].reshape(steps_per_epoch, batch_size)
        first = done % steps_per_epoch
        for indices in tqdm(
            batches[first:], title, steps_per_epoch, leave=False, disable=None, initial=first
        ):
            random = np.random.default_rng([recipe.seed, epoch, done])
            torch.manual_seed(int(random.integers(2**62)))
            varied = partial(augment, flip=recipe.flip, shift=recipe.shift, random=random)
            known = features.of(indices, varied if recipe.flip or recipe.shift else None)
            log_probabilities = _log_probabilities(network, known, trained, analytic, training=True)
            losses = F.nll_loss(log_probabilities, labels[indices], class_weights, reduction="sum")
            _descend(
                optimiser,
                losses / batch_size,
                recipe.learning_rate * _schedule(done / (epochs * steps_per_epoch)),
            )
            done += 1
            if done % steps_per_epoch == 0 or time.monotonic() - saved_at > _CHECKPOINT_EVERY_S:
                checkpoint.save(done, changing, optimiser)
                saved_at = time.monotonic()
        accuracy, nll = _validate(network, held_out, validation, trained, analytic, batch_size)
        log.info("%s: validation accuracy %.2f%%, NLL %.4f", title, 100 * accuracy, nll)
    return replace(
        network, weights={key: w.detach().cpu().contiguous() for key, w in network.weights.items()}
    )


def _trainable(
    network: Network, trained: set[str], recipe: Recipe, device: str
) -> tuple[Network, dict[str, Tensor], torch.optim.Optimizer]:
    """A copy on the device, those of its weights that training changes, and their optimiser."""
    weights = {
        key: fast_layout(weight.detach().to(device, copy=True)) for key, weight in network.weights.items()
    }
    # A formula's constants are no parameters.
    nodes = [node for node in network.nodes if node.name in trained and node.weights and node.op != "program"]
    roles = {key: role for node in nodes for role, key in node.weights.items()}
    classifier = nodes[-1].weights.values() if recipe.pretrained else ()
    groups: dict[tuple[float, int], list[Tensor]] = {}
    for key, role in roles.items():
        if role not in _STATISTICS:
            decay = recipe.weight_decay if role == "weight" and weights[key].ndim > 1 else 0.0
            pace = _NEW_CLASSIFIER_PACE if key in classifier else 1
            groups.setdefault((decay, pace), []).append(weights[key].requires_grad_())
    settings = [
        {"params": group, "weight_decay": decay, "pace": pace} for (decay, pace), group in groups.items()
    ]
    changing = {key: weights[key] for key in roles}
    return replace(network, weights=weights), changing, torch.optim.AdamW(settings, fused=True)


def _balancing(labels: Tensor, classes: int) -> Tensor:
    """Weights that average 1 over the images, and give each class the same total."""
    return len(labels) / (classes * labels.bincount(minlength=classes).clamp_min(1))


def _log_probabilities(
    network: Network, known: dict[str, Tensor], trained: set[str], analytic: bool, *, training: bool
) -> Tensor:
    if analytic:
        moments = {name: Moments(values) for name, values in known.items()}
        return log_softmax(
            run_moments(network, moments, only=trained, training=training)[network.output.name]
        )
    values = run_plain(network, known, TorchSampler() if training else None, only=trained, training=training)
    return values[network.output.name].log_softmax(-1)


def _schedule(progress: float) -> float:
    """A short linear rise, then a linear fall to zero."""
    return min(0.02 + progress / _WARM_UP_SHARE, 1 - progress)


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor, learning_rate: float) -> None:
    if not loss.isfinite():
        raise ModelError("Training diverged: the loss is no longer finite. Lower --learning-rate.")
    for group in optimiser.param_groups:
        group["lr"] = learning_rate * group["pace"]
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


@torch.no_grad()
def _validate(
    network: Network, features: Features, data: Pixels, trained: set[str], analytic: bool, batch_size: int
) -> tuple[float, float]:
    correct = loss = 0.0
    for start in range(0, len(data), batch_size):
        rows = np.arange(start, min(start + batch_size, len(data)))
        log_probabilities = _log_probabilities(
            network, features.of(rows), trained, analytic, training=False
        ).cpu()
        labels = torch.as_tensor(data.labels)[rows]
        correct += float((log_probabilities.argmax(1) == labels).sum())
        loss += float(F.nll_loss(log_probabilities, labels, reduction="sum"))
    return correct / len(data), loss / len(data)


def _digest(data: Pixels, preprocessing: Preprocessing) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(data.values).data)
    digest.update(np.asarray(data.labels, "<i8").tobytes())
    digest.update(np.array([preprocessing.mean, preprocessing.std], "<f8").tobytes())
    return digest.hexdigest()
