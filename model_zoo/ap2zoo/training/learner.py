"""A network in training, on its device, with its data and optimiser."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2zoo.calibration.factorising import would_be_faster
from ap2zoo.calibration.temperature import GRID
from ap2zoo.ir.network import Network, Node
from ap2zoo.ir.op import OPS
from ap2zoo.ir.run import TorchSampler, Tuning, run_moments, run_plain
from ap2zoo.likelihood import Likelihood
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.moments.combining import scale
from ap2zoo.moments.noise import PATCHY_COHERENCE
from ap2zoo.passes.attention import with_token_rules
from ap2zoo.passes.normalisation import normalised
from ap2zoo.training.augment import augment
from ap2zoo.training.freezing import FeatureCache, fast_layout, placed, trained_nodes
from ap2zoo.training.optimisers import optimiser_for
from ap2zoo.training.preparation import Prepared
from ap2zoo.training.recipe import Recipe

_SHARES_OF_TEMPERATURE = (0.7, 0.85, 1)  # variances soften the probabilities too, so they need less of one


class Validation(NamedTuple):
    accuracy: float
    nll: float
    calibrated_loss: float  # at the best temperature, since calibration fits one, and weighted as in training


class Learner:
    """Each step is seeded by its number, so a resumed run equals an unbroken one."""

    def __init__(
        self, prepared: Prepared, recipe: Recipe, likelihood: Likelihood, device: str, compiled: bool
    ) -> None:
        untrained, preprocessing, training, validation = prepared
        self._recipe, self._device, self._initial = recipe, device, untrained.weights
        self._likelihood = likelihood
        self._trained = trained = trained_nodes(untrained, recipe.tune, recipe.blocks)
        weights = {key: fast_layout(w.detach().to(device, copy=True)) for key, w in untrained.weights.items()}
        self._network = network = replace(untrained, weights=weights)
        nodes = [
            node for node in network.nodes if node.name in trained and node.weights and OPS[node.op].trainable
        ]
        self.weights = {key: weights[key] for node in nodes for key in node.weights.values()}
        self._tuning = _analytic_tuning(network, nodes, recipe, device)
        self.optimiser = optimiser_for(network, nodes, recipe)
        self._features, self._validation = (
            FeatureCache(network, trained, preprocessing, data.values, device)
            for data in (training, validation)
        )
        self._labels, self._validation_labels = np.asarray(training.labels), np.asarray(validation.labels)
        classes = network.output.shape[0]
        balance = recipe.balance and self._labels.dtype != np.float32  # a teacher's are balanced already
        self._class_weights = placed(likelihood.balancing(self._labels, classes), device) if balance else None
        self._batch_size = min(recipe.batch_size, len(training))
        self.steps_per_epoch = len(training) // self._batch_size
        self._bfloat16 = compiled and device == "cuda"
        self._loss: Callable[..., Tensor] = self._training_loss
        if compiled:
            self._loss = torch.compile(self._training_loss, dynamic=False)

    def batches(self, epoch: int) -> NDArray[np.int64]:
        order = np.random.default_rng([self._recipe.seed, epoch]).permutation(len(self._labels))
        return order[: self.steps_per_epoch * self._batch_size].reshape(self.steps_per_epoch, -1)

    def step(self, number: int, rows: NDArray[np.int64], learning_rate: float) -> Tensor:
        """Returns the loss, still on the device: reading it at every step would leave a GPU idle."""
        recipe, epoch = self._recipe, number // self.steps_per_epoch
        random = np.random.default_rng([recipe.seed, epoch, number])
        torch.manual_seed(int(random.integers(2**62)))
        varied = partial(augment, flip=recipe.flip, shift=recipe.shift, random=random)
        known = self._features.of(rows, varied if recipe.flip or recipe.shift else None)
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate * group["pace"]
        self.optimiser.zero_grad()
        loss = self._loss(
            known, placed(self._labels[rows], self._device), recipe.mode_in(epoch) == "analytic"
        )
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    @torch.no_grad()
    def restart(self) -> None:
        for key, weight in self.weights.items():
            weight.copy_(self._initial[key])
        self.optimiser.state.clear()

    @torch.no_grad()
    def validate(self, analytic: bool) -> Validation:
        """By AP2 or else by AP1."""
        network, batches = normalised(self._network), []
        for rows in torch.arange(len(self._validation_labels)).split(self._batch_size):
            logits = self._logits(network, self._validation.of(rows.numpy()), analytic, False)
            batches.append((logits, placed(self._validation_labels[rows.numpy()], self._device)))
        judged = [self._likelihood.judged(*batch) for batch in batches]
        accuracy, nll = (float(torch.cat(parts).double().mean()) for parts in zip(*judged, strict=True))
        # With many classes the variances make the loss dear, so the means alone find the temperature's range.
        means = [(Moments(logits.mean), labels) for logits, labels in batches]
        best = min(GRID.tolist(), key=partial(self._loss_at, means))
        shares = _SHARES_OF_TEMPERATURE if analytic else (1,)
        return Validation(accuracy, nll, min(self._loss_at(batches, best * share) for share in shares))

    def _loss_at(self, batches: list[tuple[Moments, Tensor]], temperature: float) -> float:
        losses = [
            self._likelihood.loss(scale(logits, 1 / temperature), labels, self._class_weights) * len(labels)
            for logits, labels in batches
        ]
        return float(torch.stack(losses).sum()) / len(self._validation_labels)

    def snapshot(self) -> dict[str, Tensor]:
        return {key: weight.detach().to("cpu", copy=True) for key, weight in self.weights.items()}

    @torch.no_grad()
    def result(self, snapshot: dict[str, Tensor] | None = None) -> Network:
        chosen = self._network.weights | (snapshot or {})
        weights = {key: weight.detach().cpu().contiguous() for key, weight in chosen.items()}
        return normalised(replace(self._network, weights=weights))

    def _training_loss(self, known: dict[str, Tensor], labels: Tensor, analytic: bool) -> Tensor:
        network = normalised(self._network)
        with torch.autocast(self._device, torch.bfloat16, enabled=self._bfloat16):
            logits = self._logits(network, known, analytic, True)
            return self._likelihood.loss(logits, labels, self._class_weights)

    def _logits(self, network: Network, known: dict[str, Tensor], analytic: bool, training: bool) -> Moments:
        by_batch = training and self._recipe.normalisation != "frozen"
        network = replace(network, nodes=tuple(node for node in network.nodes if node.name in self._trained))
        if analytic:
            moments = {name: Moments(values) for name, values in known.items()}
            found = run_moments(with_token_rules(network), moments, self._tuning, training=by_batch)
            return found[network.output.name].map(lambda values: values.float())
        values = run_plain(network, known, TorchSampler() if training else None, training=by_batch)
        return Moments(values[network.output.name].float())


def _analytic_tuning(network: Network, nodes: list[Node], recipe: Recipe, device: str) -> Tuning:
    """A backbone's layers are wide, and there the cheap rule that serves it nearly halves the cost of a step."""
    wide = [node.name for node in nodes if recipe.pretrained and would_be_faster(network, node)]
    patchy = Correction(coherence=torch.full((1,), PATCHY_COHERENCE, device=device))
    return Tuning(
        {node.name: patchy for node in nodes if recipe.channel_dropout and node.op == "conv2d"}, wide
    )
