"""Rules for sums, products and means."""

import torch

from ap2zoo.moments import combining, maxima
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.ops.table import RULES, Layer, Rule


def _scale(layer: Layer, x: Moments) -> Moments:
    """`factor` and `offset` are numbers among the attributes, or tensors among the weights."""
    terms = {"factor": 1.0, **layer.attributes, **layer.weights}
    return combining.scale(x, terms["factor"], terms.get("offset"))


RULES["scale"] = Rule(lambda layer, x: _scale(layer, Moments(x)).mean, _scale)
RULES["add"] = Rule(lambda layer, x, y: x + y, lambda layer, x, y: combining.add(x, y))
RULES["multiply"] = Rule(lambda layer, x, y: x * y, lambda layer, x, y: combining.multiply(x, y))
RULES["maximum"] = Rule(lambda layer, x, y: torch.maximum(x, y), lambda layer, x, y: maxima.maximum(x, y))


def _neutral_correction(layer: Layer, x: Moments) -> Correction:
    channel_axis = x.channel_axis()
    shape = [size if axis == channel_axis else 1 for axis, size in enumerate(layer.shape, 1)]
    over_pixels = channel_axis not in (None, *layer.attributes["axes"])
    return Correction(scale_out=torch.ones(shape), coherence=torch.full(shape, x.coherence * over_pixels))


# Here and in the rules for shapes, axis 0 is the batch.
RULES["mean"] = Rule(
    plain=lambda layer, x: x.mean(layer.attributes["axes"], keepdim=True),
    moments=lambda layer, x: combining.average(x, layer.attributes["axes"], layer.correction),
    neutral_correction=_neutral_correction,
)
