"""Rules for activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments import maxima
from ap2zoo.rules.table import RULES, Layer, Rule


def _leaky_relu_plain(layer: Layer, x: Tensor) -> Tensor:
    alpha = layer.attributes["alpha"]
    return F.leaky_relu(x, alpha) if alpha else torch.relu(x)


RULES["leaky_relu"] = Rule(_leaky_relu_plain, lambda layer, x: maxima.leaky_relu(x, **layer.attributes))
