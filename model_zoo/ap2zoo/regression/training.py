"""Training by analytic dropout, and the search for the dropout rate and the number of steps."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ap2serve.tasks.regression import Noise
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import Network
from ap2zoo.regression.calibration import fit_noise, match_sampling
from ap2zoo.regression.graphs import ap2_outputs
from ap2zoo.regression.rows import Columns, Rows

log = logging.getLogger(__name__)

RATES = (0.005, 0.05, 0.3)

_BATCH = 128
_VALIDATION_SHARE, _MAX_VALIDATION_ROWS = 0.2, 10_000
_FEWEST_STEPS, _MOST_STEPS = 600, 10_000  # of the middle length that the search tries
_LENGTH_RATIO = 4


class Trial(NamedTuple):
    log_likelihood: float  # on the validation rows, in the network's units
    rate: float
    steps: int
    noise: Noise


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
    """A trained copy. The loss is the log of E(y − ŷ)² under dropout, which AP2 gives without sampling.

    Up to a constant, that is the data term of the variational bound at its best τ. Weight decay is the prior.
    """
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
        mean, variance = ap2_outputs(network, inputs.index_select(0, batch)).values()
        errors = mean - targets.index_select(0, batch)
        variance.addcmul(errors, errors).mean(0).log().sum().backward()
        optimiser.param_groups[0]["lr"] = peak * (1 - step / steps)
        optimiser.step()
        for weight in weights.values():
            weight.grad = None
    return replace(network, weights={key: weight.detach() for key, weight in weights.items()})


def search(
    start: Network, columns: Columns, rows: Rows, rates: Sequence[float], effort: float, seed: int
) -> Trial:
    """Tries each rate, then the best one in a shorter and a longer run. The rows' own validation part decides."""
    training, validation = rows.split(min(round(_VALIDATION_SHARE * len(rows)), _MAX_VALIDATION_ROWS), seed)
    seen, unseen = columns.tensors(training), columns.tensors(validation)

    def trial(rate: float, length: float) -> Trial:
        steps = math.ceil(length)
        network = fit(start, *seen, rate, steps, seed)
        noise, likelihood = fit_noise(network, match_sampling(network, seen[0], seed), *unseen)
        shown = likelihood - sum(math.log(target.std) for target in columns.targets)
        log.info("Dropout %g for %d steps: validation log-likelihood %.3f", rate, steps, shown)
        return Trial(likelihood, rate, steps, noise)

    def likeliest(trials: Sequence[Trial]) -> Trial:
        return max(trials, key=lambda trial: trial.log_likelihood)

    length = effort * min(max(len(rows) / 8, _FEWEST_STEPS), _MOST_STEPS)
    best = likeliest([trial(rate, length) for rate in rates])
    return likeliest(
        [best, trial(best.rate, length / _LENGTH_RATIO), trial(best.rate, length * _LENGTH_RATIO)]
    )
