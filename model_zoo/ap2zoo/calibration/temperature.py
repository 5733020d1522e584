"""One bounded temperature for a method, kept only if it helps."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ap2serve.methods import FAMILIES, Method
from ap2zoo.likelihood import Likelihood

GRID = torch.logspace(-2, 2, 41, base=2)  # from 1/4 to 4, with 1 in the middle
# A parameter that means nothing still gains half a nat on the data that it was fitted to.
_LEAST_GAIN_NATS = 1.0
# A few images with hardly an error always ask for surer answers. This prior, in nats, makes that take evidence.
_AGAINST_SHARPENING = (GRID.double().log().clamp_max(0) / 0.25).square() / 2
_MOST_LOGITS = 2e6  # of images times classes: 2,000 images in random order settle one number
_CACHED_VALUES = 1 << 18  # with 1,000 classes, staying in the cache is three times as fast


def fit_temperature(
    batches: Iterable[tuple[Tensor, Tensor]],
    likelihood: Likelihood,
    least_gain_nats: float = _LEAST_GAIN_NATS,
) -> float:
    """Minimises the NLL over batches of logits (images, classes, samples) and labels."""
    losses, seen = _AGAINST_SHARPENING.clone(), 0
    for logits, labels in batches:
        if seen >= _MOST_LOGITS:
            break
        seen += logits.shape[0] * logits.shape[1]
        rows = max(_CACHED_VALUES // logits[0].numel(), 1)
        for part, truth in zip(logits.split(rows), labels.split(rows), strict=True):
            losses += torch.stack([likelihood.sampled_nll(part / tried, truth).sum() for tried in GRID])
    best = int(losses.argmin())
    if losses[len(GRID) // 2] - losses[best] <= least_gain_nats:
        return 1.0
    if best in (0, len(GRID) - 1):
        return float(GRID[best])
    before, at, after = losses[best - 1 : best + 2].tolist()
    vertex = (before - after) / (2 * (before - 2 * at + after))  # of the parabola through the three
    return round(float(GRID[best]) * math.pow(GRID[1] / GRID[0], vertex), 4)


def temperatures(
    logits: Callable[[Method], Iterable[tuple[Tensor, Tensor]]], likelihood: Likelihood
) -> dict[str, float]:
    """If one method needs a temperature, all get one. Otherwise like methods fall on both sides of the bar."""
    found: dict[str, float] = {m: fit_temperature(logits(m), likelihood) for m in FAMILIES}
    if set(found.values()) != {1.0}:
        found |= {m: fit_temperature(logits(m), likelihood, 0.0) for m in FAMILIES if found[m] == 1.0}
    return found
