"""The training loop. Each step is seeded by its number, so a resumed run equals an unbroken one."""

import hashlib
import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ap2serve.preprocessing import Preprocessing
from ap2zoo.data.images import Pixels
from ap2zoo.errors import ModelError
from ap2zoo.graph.network import INPUT, Network
from ap2zoo.graph.run import TorchSampler, run_moments, run_plain
from ap2zoo.moments.base import Moments
from ap2zoo.moments.softmax import log_softmax
from ap2zoo.training.augment import augment
from ap2zoo.training.checkpoints import Checkpoint
from ap2zoo.training.recipe import Recipe

log = logging.getLogger(__name__)

_CHECKPOINT_EVERY_S = 60
_WARM_UP_SHARE = 0.05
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
    network, optimiser = _trainable(network, recipe, device)
    checkpoint = Checkpoint(checkpoints, recipe, _digest(training, preprocessing))
    batch_size = min(recipe.batch_size, len(training))
    steps_per_epoch = len(training) // batch_size
    epochs = recipe.warm_start_epochs + recipe.epochs
    done = checkpoint.restore(network.weights, optimiser)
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
            batch = training.take(indices)
            batch = replace(batch, values=augment(batch.values, recipe.flip, recipe.shift, random))
            inputs, labels = _tensors(batch, preprocessing, device)
            loss = F.nll_loss(_log_probabilities(network, inputs, analytic, training=True), labels)
            _descend(optimiser, loss, recipe.learning_rate * _schedule(done / (epochs * steps_per_epoch)))
            done += 1
            if done % steps_per_epoch == 0 or time.monotonic() - saved_at > _CHECKPOINT_EVERY_S:
                checkpoint.save(done, network.weights, optimiser)
                saved_at = time.monotonic()
        accuracy, nll = _validate(network, validation, preprocessing, analytic, batch_size, device)
        log.info("%s: validation accuracy %.2f%%, NLL %.4f", title, 100 * accuracy, nll)
    return replace(
        network, weights={key: w.detach().cpu().contiguous() for key, w in network.weights.items()}
    )


def _trainable(network: Network, recipe: Recipe, device: str) -> tuple[Network, torch.optim.Optimizer]:
    statistics = {key for node in network.nodes for role, key in node.weights.items() if role in _STATISTICS}
    weights = {
        key: _fast_layout(weight.detach().to(device, copy=True)).requires_grad_(key not in statistics)
        for key, weight in network.weights.items()
    }
    learned = [weight for weight in weights.values() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in learned if weight.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [weight for weight in learned if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return replace(network, weights=weights), torch.optim.AdamW(groups, fused=True)


def _fast_layout(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _tensors(batch: Pixels, preprocessing: Preprocessing, device: str) -> tuple[Tensor, Tensor]:
    inputs = torch.from_numpy(preprocessing.normalise(batch.values))
    return _fast_layout(inputs.to(device)), torch.as_tensor(batch.labels, device=device)


def _log_probabilities(network: Network, inputs: Tensor, analytic: bool, *, training: bool) -> Tensor:
    if analytic:
        values = run_moments(network, {INPUT: Moments(inputs)}, training=training)
        return log_softmax(values[network.output.name])
    sampler = TorchSampler() if training else None
    return run_plain(network, {INPUT: inputs}, sampler, training=training)[network.output.name].log_softmax(
        -1
    )


def _schedule(progress: float) -> float:
    """A short linear rise, then a linear fall to zero."""
    return min(0.02 + progress / _WARM_UP_SHARE, 1 - progress)


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor, learning_rate: float) -> None:
    if not loss.isfinite():
        raise ModelError("Training diverged: the loss is no longer finite. Lower --learning-rate.")
    for group in optimiser.param_groups:
        group["lr"] = learning_rate
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


@torch.no_grad()
def _validate(
    network: Network, data: Pixels, preprocessing: Preprocessing, analytic: bool, batch_size: int, device: str
) -> tuple[float, float]:
    correct = loss = 0.0
    for start in range(0, len(data), batch_size):
        inputs, labels = _tensors(data.take(slice(start, start + batch_size)), preprocessing, device)
        log_probabilities = _log_probabilities(network, inputs, analytic, training=False)
        correct += float((log_probabilities.argmax(1) == labels).sum())
        loss += float(F.nll_loss(log_probabilities, labels, reduction="sum"))
    return correct / len(data), loss / len(data)


def _digest(data: Pixels, preprocessing: Preprocessing) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(data.values).data)
    digest.update(np.asarray(data.labels, "<i8").tobytes())
    digest.update(np.array([preprocessing.mean, preprocessing.std], "<f8").tobytes())
    return digest.hexdigest()
