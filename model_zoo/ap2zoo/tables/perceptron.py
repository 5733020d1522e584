"""The regression that `ap2 train` makes, and the search for its dropout rate and number of steps."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ap2serve.bundle.files import Bundle
from ap2serve.tables.columns import Column
from ap2serve.tables.regression import RegressionManifest, TargetNoise
from ap2serve.text import counted, listed
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.tables.regression import (
    FEWEST_HELD_OUT,
    MOST_HELD_OUT,
    Regression,
    fit_noise,
    loss,
    match_sampling,
)
from ap2zoo.tables.rows import Rows, Schema

log = logging.getLogger(__name__)

HIDDEN = (50,)
RATES = (0.005, 0.05, 0.3)

_BATCH = 128
_VALIDATION_SHARE, _MAX_VALIDATION_ROWS = 0.2, 10_000
_FEWEST_STEPS, _MOST_STEPS = 600, 10_000  # of the middle length that the search tries
_LENGTH_RATIO = 4


class SearchTrial(NamedTuple):
    log_likelihood: float  # on the validation rows, in the network's units
    rate: float
    steps: int
    noise: TargetNoise


def train_bundle(
    out: Path,
    inputs: Sequence[Column],
    targets: Sequence[Column],
    rows: Rows,
    *,
    hidden: Sequence[int] = HIDDEN,
    rates: Sequence[float] = RATES,
    effort: float = 1.0,
    seed: int = 0,
) -> Bundle[RegressionManifest]:
    """A tenth of the rows is held out for the intervals. The rest choose the recipe and τ, then train it."""
    rows.require(3 * FEWEST_HELD_OUT, "Training")
    training, held_out = rows.split(min(max(len(rows) // 10, FEWEST_HELD_OUT), MOST_HELD_OUT), seed)
    columns = Schema.fitted(inputs, targets, training)
    names = listed([column.name for column in columns.inputs])
    log.info("Training on %d rows, with %d held out. Inputs: %s", len(training), len(held_out), names)
    seen = columns.tensors(training)
    start = perceptron(seen[0].shape[1], hidden, len(targets), seed)
    # No gradient reaches the weights of a constant column, so they would stay random.
    start.weights[start.readers(INPUT)[0].weights["weight"]].mul_(seen[0].any(0))
    best = search(start, columns, training, rates, effort, seed)
    log.info("Chosen: dropout %g for %s", best.rate, counted(best.steps, "step"))
    network = fit(start, *seen, best.rate, best.steps, seed)
    recipe = {
        "hidden": list(hidden),
        "dropout": best.rate,
        "steps": best.steps,
        "effort": effort,
        "seed": seed,
    }
    provenance = {"recipe": recipe, "training_rows": len(training)}
    match = match_sampling(network, seen[0], seed)
    return Regression(network, columns, match, best.noise, provenance=provenance).bundle(out, held_out)


def perceptron(
    inputs: int, hidden: Sequence[int], outputs: int, seed: int, activation: Callable[[], nn.Module] = nn.ReLU
) -> Network:
    """With dropout after each hidden layer, at a rate that `fit` sets."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential()
        for before, after in itertools.pairwise([inputs, *hidden]):
            model.extend([nn.Linear(before, after), activation(), nn.Dropout()])
        model.append(nn.Linear(hidden[-1], outputs))
    return trace(model, (inputs,))


def fit(start: Network, inputs: Tensor, targets: Tensor, rate: float, steps: int, seed: int) -> Network:
    """A trained copy. Weight decay is the prior."""
    nodes = tuple(
        replace(node, attributes=node.attributes | {"rate": rate}) if node.op == "dropout" else node
        for node in start.nodes
    )
    weights = {key: weight.clone().requires_grad_() for key, weight in start.weights.items()}
    network = replace(start, nodes=nodes, weights=weights)
    units = sum(node.shape[0] for node in nodes if node.op == "dropout")
    peak = min(0.02, 1 / units)
    optimiser = torch.optim.AdamW(weights.values(), betas=(0.9, 0.99), weight_decay=0.01, fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        batch = torch.randint(len(inputs), (_BATCH,), generator=generator)
        loss(network, inputs.index_select(0, batch), targets.index_select(0, batch)).backward()
        optimiser.param_groups[0]["lr"] = peak * (1 - step / steps)
        optimiser.step()
        for weight in weights.values():
            weight.grad = None
    return replace(network, weights={key: weight.detach() for key, weight in weights.items()})


def search(
    start: Network, columns: Schema, rows: Rows, rates: Sequence[float], effort: float, seed: int
) -> SearchTrial:
    """Tries each rate, then the best one in a shorter and a longer run. The rows' own validation part decides."""
    training, validation = rows.split(min(round(_VALIDATION_SHARE * len(rows)), _MAX_VALIDATION_ROWS), seed)
    seen, unseen = columns.tensors(training), columns.tensors(validation)

    def trial(rate: float, length: float) -> SearchTrial:
        steps = math.ceil(length)
        network = fit(start, *seen, rate, steps, seed)
        noise, likelihood = fit_noise(network, match_sampling(network, seen[0], seed), *unseen)
        shown = likelihood - sum(math.log(target.std) for target in columns.targets)
        log.info("Dropout %g for %s: validation log-likelihood %.3f", rate, counted(steps, "step"), shown)
        return SearchTrial(likelihood, rate, steps, noise)

    def likeliest(trials: Sequence[SearchTrial]) -> SearchTrial:
        return max(trials, key=lambda trial: trial.log_likelihood)

    length = effort * min(max(len(rows) / 8, _FEWEST_STEPS), _MOST_STEPS)
    best = likeliest([trial(rate, length) for rate in rates])
    return likeliest(
        [best, trial(best.rate, length / _LENGTH_RATIO), trial(best.rate, length * _LENGTH_RATIO)]
    )
