"""Chooses the convolutions whose variance may take the cheap, factorised path."""

from collections.abc import Callable, Mapping

import torch
from tqdm import tqdm

from ap2zoo.ir.network import Network, Node
from ap2zoo.ir.run import UNTUNED, Tuning
from ap2zoo.moments.base import Moments

_MAX_ERROR = 0.05  # half of what 100 samples leave in a mean
_CHANNEL_BLOCK = 8  # onnxruntime's fast depthwise convolution needs whole blocks
_TINY = 1e-30


@torch.no_grad()
def factorisable(network: Network, run: Callable[[Tuning], Mapping[str, Moments]]) -> list[str]:
    """Tries each in turn on the images that `run` uses, and keeps those that barely move the logits."""
    exact, output = run(UNTUNED), network.output.name
    noisy = (node for node in network.nodes if node.name in exact and exact[node.name].variance is not None)
    candidates = [node.name for node in noisy if would_be_faster(network, node)]
    return [
        name
        for name in tqdm(candidates, "Choosing fast layers", leave=False, disable=None, delay=1)
        if _error(run(Tuning(factorised=[name]))[output], exact[output]) <= _MAX_ERROR
    ]


def would_be_faster(network: Network, node: Node) -> bool:
    if node.op != "conv2d" or node.attributes["groups"] > 1:
        return False
    outputs, inputs, *kernel = network.weights[node.weights["weight"]].shape
    return max(kernel) > 1 and inputs % _CHANNEL_BLOCK == 0 and outputs >= _CHANNEL_BLOCK


def _error(logits: Moments, exact: Moments) -> float:
    """The change in means and standard deviations, in standard deviations.

    What is the same for all images is left out, because calibration goes on to fit it.
    """
    std = exact.variance_or_zero().sqrt()
    changes = torch.stack([logits.mean - exact.mean, logits.variance_or_zero().sqrt() - std])
    return float((changes - changes.mean(1, keepdim=True)).abs().sum() / (std.sum() + _TINY))
