"""The search for a learning rate of appendix B.3: the one with the lowest training loss after a few epochs."""

import logging
import math
from collections.abc import Callable
from functools import cache

import torch

from ap2zoo.errors import ModelError
from ap2zoo.training.learner import Learner

log = logging.getLogger(__name__)

_FACTOR = 3.0
_FARTHEST = 6  # factors from the start


def trial_loss(learner: Learner, epochs: int, rate: float) -> float:
    """The mean loss in the last of these epochs at a constant rate. The learner then starts afresh."""
    for epoch in range(epochs):
        numbered = enumerate(learner.batches(epoch), epoch * learner.steps_per_epoch)
        loss = float(torch.stack([learner.step(number, rows, rate) for number, rows in numbered]).mean())
        if not math.isfinite(loss):
            break
    learner.restart()
    log.info("Learning rate %.3g: training loss %.4f", rate, loss)
    return loss


def best_rate(loss_at: Callable[[float], float], start: float) -> float:
    """Walks downhill in factors of three, then takes the vertex of the parabola through the best three."""

    @cache
    def loss(power: int) -> float:
        found = loss_at(start * _FACTOR**power)
        return found if math.isfinite(found) else math.inf

    best = 0
    direction = 1 if loss(0) < math.inf and loss(1) < loss(0) else -1
    while abs(best) < _FARTHEST and (loss(best) == math.inf or loss(best + direction) < loss(best)):
        best += direction
    if loss(best) == math.inf:
        raise ModelError("Training diverged at every rate that was tried. Lower --learning-rate.")
    if abs(best) == _FARTHEST:
        return start * _FACTOR**best
    below, at, above = loss(best - 1), loss(best), loss(best + 1)
    bend = below - 2 * at + above
    vertex = (below - above) / (2 * bend) if 0 < bend < math.inf else 0.0
    return float(f"{start * _FACTOR ** (best + vertex):.3g}")
