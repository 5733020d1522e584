"""What is fitted after training: AP2's match to sampling, the 1/τ term, and the scores behind intervals."""

import math

import numpy as np
import torch
from torch import Tensor

from ap2serve.inference.runtime import Runtime
from ap2serve.inference.task import Floats
from ap2serve.tasks.regression import Noise
from ap2zoo.errors import ModelError
from ap2zoo.ir.network import Network
from ap2zoo.ir.run import TorchSampler
from ap2zoo.regression.graphs import ap2_outputs, sampled_outputs
from ap2zoo.regression.rows import Rows

INTERVAL_METHODS = ("ap1", "ap2", "mc-100")

_MATCHED_ROWS, _MATCHED_SAMPLES = 256, 100
_BATCH = 4096
_TINY = 1e-12
# Dropout's share of the mean variance. It keeps some, since only that part grows away from the data.
_SHARES = np.linspace(0.1, 0.99, 30)


def log_likelihood(squared_errors: Floats, variance: Floats) -> Floats:
    """Of a Gaussian, averaged over the rows, for each target."""
    return np.asarray(-0.5 * (squared_errors / variance + np.log(2 * math.pi * variance)).mean(0))


@torch.no_grad()
def match_sampling(network: Network, inputs: Tensor, seed: int) -> list[float]:
    """For each target, the factor that gives AP2's deviation the same average as sampling's."""
    inputs = inputs[:_MATCHED_ROWS]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        parts = [
            sampled_outputs(network, part, _MATCHED_SAMPLES, TorchSampler()) for part in inputs.split(32)
        ]
    sampled = torch.cat([part["variance"] for part in parts]) * (_MATCHED_SAMPLES / (_MATCHED_SAMPLES - 1))
    analytic = ap2_outputs(network, inputs)["variance"]
    ratios = (sampled + _TINY).sqrt().sum(0) / (analytic + _TINY).sqrt().sum(0)
    return [float(ratio) ** 2 for ratio in _finite(ratios)]


@torch.no_grad()
def fit_noise(network: Network, match: list[float], inputs: Tensor, targets: Tensor) -> tuple[Noise, float]:
    """The likeliest s and 1/τ in Var(y*) = s·Var(ŷ) + 1/τ, and the log-likelihood that they reach.

    Given dropout's share of the variance, the best overall size has a closed form. So only the share is searched.
    """
    parts = [ap2_outputs(network, part) for part in inputs.split(_BATCH)]
    mean, variance = (_finite(torch.cat([part[field] for part in parts])) for field in ("mean", "variance"))
    errors = (targets.numpy() - mean) ** 2 + _TINY
    usual = (variance * match).mean(0) + _TINY
    sizes, likelihoods = [], []
    for share in _SHARES:
        shape = share * variance * match / usual + (1 - share)
        sizes.append((errors / shape).mean(0))
        likelihoods.append(log_likelihood(errors, shape * sizes[-1]))
    best = np.argmax(likelihoods, 0)
    size, shares = np.choose(best, sizes), _SHARES[best]
    noise = Noise(dropout_scale=(size * shares / usual).tolist(), inverse_tau=(size * (1 - shares)).tolist())
    return noise, float(np.max(likelihoods, 0).sum())


def conformal_scores(runtime: Runtime, held_out: Rows) -> dict[str, list[list[float]]]:
    """From the very graphs that will serve."""
    return {
        method: np.sort(runtime.run(held_out.inputs, method).conformal_scores(held_out.targets).T).tolist()
        for method in INTERVAL_METHODS
    }


def _finite(values: Tensor) -> Floats:
    if not values.isfinite().all():
        raise ModelError(
            "The model gives values that are not finite. Check its weights, and the rows' scale."
        )
    return values.double().numpy()
