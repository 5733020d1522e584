"""The optimisers, and the schedule of the learning rate that goes with each."""

import torch
from torch import Tensor

from ap2zoo.ir.network import Network, Node
from ap2zoo.training.recipe import Recipe

_WARM_UP_SHARE = 0.05
_LAST_SGD_SHARE = 0.01  # appendix B.3: a tenth after 600 of 1,200 epochs
_NEW_CLASSIFIER_PACE = 10  # times the learning rate of pretrained layers
_STATISTICS = ("running_mean", "running_var")


def optimiser_for(network: Network, nodes: list[Node], recipe: Recipe) -> torch.optim.Optimizer:
    """Turns on the gradients of these nodes' parameters. A group's `pace` multiplies the learning rate."""
    roles = {key: role for node in nodes for role, key in node.weights.items()}
    classifier = nodes[-1].weights.values() if recipe.pretrained else ()
    groups: dict[tuple[float, int], list[Tensor]] = {}
    for key, role in roles.items():
        if role not in _STATISTICS:
            weight = network.weights[key]
            decay = recipe.weight_decay if role == "weight" and weight.ndim > 1 else 0.0
            pace = _NEW_CLASSIFIER_PACE if key in classifier else 1
            groups.setdefault((decay, pace), []).append(weight.requires_grad_())
    settings = [
        {"params": group, "weight_decay": decay, "pace": pace} for (decay, pace), group in groups.items()
    ]
    if recipe.optimiser == "sgd":
        return torch.optim.SGD(settings, momentum=0.9, nesterov=True, foreach=True)
    return torch.optim.AdamW(settings, fused=True)


def schedule(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """The share of the peak rate: lr·γᵏ in epoch k for SGD, and else a short rise and a linear fall to zero."""
    if recipe.optimiser == "sgd":
        return float(_LAST_SGD_SHARE ** (step // steps_per_epoch / recipe.all_epochs))
    progress = step / (recipe.all_epochs * steps_per_epoch)
    return min(0.02 + progress / _WARM_UP_SHARE, 1 - progress)
