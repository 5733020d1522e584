"""A classifier on frozen features, trained to convergence with analytic dropout.

Nothing here is chosen from a user's labels, so nothing can flatter the promises that are cross-fitted on them.
docs/measurements/models.md says on which data the constants were chosen.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2zoo.data.images import presence
from ap2zoo.ir.anatomy import noisy_nodes
from ap2zoo.ir.network import Network
from ap2zoo.likelihood import Likelihood
from ap2zoo.moments.base import Moments
from ap2zoo.moments.noise import dropout
from ap2zoo.ops.noise import CENTRED_DROPOUT

_LENGTH = 10  # of a typical centred feature vector, at which the weights and the biases converge together
_PRECISION = 3  # of the weights' Gaussian prior, at that length
_MOST_STEPS, _LOGITS_AT_ONCE = 60, 1 << 20


def has_linear_head(network: Network) -> bool:
    """Whether all that follows the stem is dropout on a vector, and one linear layer."""
    noisy = noisy_nodes(network)
    head = [(node.op, len(node.shape)) for node in network.nodes if node.name in noisy]
    return head == [("dropout", 1), ("linear", 1)]


@torch.enable_grad()
def with_trained_head(
    network: Network,
    features: Tensor,
    labels: NDArray[Any],
    items: NDArray[np.int64],
    likelihood: Likelihood,
    *,
    balance: bool = False,
    portion: float = 1.0,
) -> Network:
    """`features` are what the dropout reads. The photos of an item share the weight of one.

    A head on a `portion` of the data gets that much of the prior, so that it is as sure as the one that is served.
    """
    noise, layer = network.node(network.output.inputs[0]), network.output
    classes, rate = layer.shape[0], noise.attributes["rate"]
    present = torch.from_numpy(presence(labels, classes))
    outcomes = torch.cat([present, ~present], 1) if labels.ndim == 2 else present
    odds = torch.from_numpy(likelihood.balancing(labels, classes)).flatten() if balance else 1.0
    shares = torch.from_numpy(1 / np.bincount(items)[items]).float()
    centre = features.mean(0)
    scale = _LENGTH / (features - centre).square().sum(1).mean().sqrt().clamp_min(1e-6)
    x = dropout(Moments((features - centre) * scale), rate)
    weight, bias = (torch.zeros(shape, requires_grad=True) for shape in ((classes, len(centre)), (classes,)))
    optimiser = torch.optim.LBFGS(
        [weight, bias],
        max_iter=_MOST_STEPS,
        tolerance_change=1e-5,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def part(loss: Tensor) -> Tensor:
        (loss / shares.sum()).backward()
        return loss.detach() / shares.sum()

    def nll(rows: slice) -> Tensor:
        logits = Moments(x.mean[rows] @ weight.T + bias, x.variance_or_zero()[rows] @ weight.square().T)
        # The paper's closed form takes time in proportion to the classes.
        return -shares[rows] @ (likelihood.log_outcomes(logits, paper=True) * outcomes[rows] * odds).sum(1)

    def loss() -> Tensor:
        optimiser.zero_grad()
        size = max(_LOGITS_AT_ONCE // classes, 1)
        batches = (part(nll(slice(start, start + size))) for start in range(0, len(features), size))
        return sum(batches, part(portion * _PRECISION / 2 * weight.square().sum()))

    optimiser.step(loss)
    fitted = {"centre": centre, "weight": weight.detach() * scale, "bias": bias.detach()}
    key = {role: f"(head)/{role}" for role in fitted}
    nodes = (
        *(node for node in network.nodes if node not in (noise, layer)),
        replace(noise, op=CENTRED_DROPOUT, weights={"centre": key["centre"]}),
        replace(layer, weights={role: key[role] for role in ("weight", "bias")}),
    )
    weights = network.weights | {key[role]: value for role, value in fitted.items()}
    return replace(network, nodes=nodes, weights=weights).ending_at(layer.name)
