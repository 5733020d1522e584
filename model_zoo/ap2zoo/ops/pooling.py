"""Rules for pooling."""

import torch
import torch.nn.functional as F

from ap2zoo.moments import adaptive, pooling
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.ops.table import RULES, Layer, Rule


def _neutral_correction(layer: Layer, x: Moments) -> Correction:
    channels = layer.shape[0]
    return Correction(scale_out=torch.ones(channels), coherence=torch.full((channels,), x.coherence))


RULES["max_pool2d"] = Rule(
    plain=lambda layer, x: F.max_pool2d(x, **layer.attributes),
    moments=lambda layer, x: pooling.max_pool2d(x, **layer.attributes, paper=layer.paper),
)

RULES["avg_pool2d"] = Rule(
    plain=lambda layer, x: F.avg_pool2d(x, **layer.attributes),
    moments=lambda layer, x: pooling.avg_pool2d(x, **layer.attributes, correction=layer.correction),
    neutral_correction=_neutral_correction,
)

RULES["adaptive_avg_pool2d"] = Rule(
    plain=lambda layer, x: adaptive.adaptive_avg_pool2d(Moments(x), layer.shape[1:]).mean,
    moments=lambda layer, x: adaptive.adaptive_avg_pool2d(x, layer.shape[1:]),
)

RULES["adaptive_max_pool2d"] = Rule(
    plain=lambda layer, x: adaptive.adaptive_max_pool2d(Moments(x), layer.shape[1:]).mean,
    moments=lambda layer, x: adaptive.adaptive_max_pool2d(x, layer.shape[1:]),
)
