"""The rule for a maximum over linear maps of one input.

The node reads that input, and then for each piece the layer that holds it. Piece i is the channels
`channels[i]` of its layer, whose weight is `weight{i}`. `geometry` is that of the convolutions.
"""

from functools import partial, reduce

import torch
from torch import Tensor

from ap2zoo.ir.op import OPS, Layer, Op
from ap2zoo.moments import combining
from ap2zoo.moments.affine import apply_weights
from ap2zoo.moments.base import Moments
from ap2zoo.moments.maxout import maxout, piece_covariances
from ap2zoo.moments.pooling import stacked
from ap2zoo.moments.printed import one_shot_maximum


def _piece(layer: Layer, number: int, axis: int, values: Tensor) -> Tensor:
    return values.index_select(axis, torch.tensor(layer.attributes["channels"][number], device=values.device))


def _plain(layer: Layer, x: Tensor, *outputs: Tensor) -> Tensor:
    pieces = (_piece(layer, number, 1, output) for number, output in enumerate(outputs))
    return reduce(torch.maximum, pieces).reshape(-1, *layer.shape)


def _moments(layer: Layer, x: Moments, *outputs: Moments) -> Moments:
    pieces = [output.map(partial(_piece, layer, number, 1)) for number, output in enumerate(outputs)]
    if layer.paper and len(pieces) > 2:
        largest = one_shot_maximum(stacked([piece.map(lambda v: v.unsqueeze(1)) for piece in pieces]), 1)
    else:
        weights = [_piece(layer, i, 0, layer.weights[f"weight{i}"]) for i in range(len(pieces))]
        of_variance = partial(apply_weights, x.variance_or_zero(), **layer.attributes["geometry"])
        largest = maxout(pieces, piece_covariances(pieces, weights, of_variance))
    return combining.reshape(largest, layer.shape)


OPS["maxout"] = Op(plain=_plain, moments=_moments, steps=False, trainable=True)
