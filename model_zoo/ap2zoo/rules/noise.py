"""Rules for sources of noise."""

from ap2zoo.moments import noise
from ap2zoo.moments.base import Moments
from ap2zoo.rules.table import RULES, Layer, Rule


def _dropout_moments(layer: Layer, x: Moments) -> Moments:
    shared_by_pixels = tuple(layer.attributes["mask_shape"][1:]) != layer.shape[1:]
    return noise.dropout(x, layer.attributes["rate"], shared_by_pixels=shared_by_pixels)


# `mask_shape` broadcasts over one image's units: (C, 1, 1) is channel dropout.
RULES["dropout"] = Rule(
    plain=lambda layer, x: x,
    moments=_dropout_moments,
    sample=lambda layer, sampler, x: sampler.dropout(x, site=layer.site, **layer.attributes),
)
