"""Cross-fitting: each item is answered by a head that did not see it, so that every label both trains and certifies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.bundle.preprocessing import Preprocessing
from ap2zoo.calibration.batches import in_batches
from ap2zoo.data.images import Pixels
from ap2zoo.data.items import with_items
from ap2zoo.data.lookalikes import lookalikes
from ap2zoo.ir.anatomy import noisy_nodes, stem_outputs
from ap2zoo.ir.network import Network
from ap2zoo.ir.run import run_moments
from ap2zoo.lowering.stem import Stem
from ap2zoo.moments.base import Moments

FOLDS = 10


def with_folds(data: Pixels, features: Tensor, seed: int) -> Pixels:
    """Deals the items out at random, with lookalikes together.

    Dealt class by class, an item would leave more of its class to train on than a new photo finds, and be easier.
    """
    data = with_items(data)
    units, unit = np.unique(lookalikes(data, features.numpy()), return_inverse=True)
    return replace(data, folds=np.random.default_rng([seed, FOLDS]).permutation(len(units))[unit] % FOLDS)


def without_leaks(data: Pixels, links: NDArray[np.int64]) -> Pixels:
    """A long chain of related photos, such as a video, is cut into several items. Those at a cut only train.

    `links` are the pairs of related rows.
    """
    items, folds = np.asarray(data.items), np.asarray(data.folds)
    leaks = np.isin(items, items[links[folds[links[:, 0]] != folds[links[:, 1]]]])
    return replace(data, picked=leaks if data.picked is None else leaks | data.picked)


def features_of(network: Network, stem: Stem, preprocessing: Preprocessing, data: Pixels) -> Tensor:
    """What the head reads."""
    (name,) = stem_outputs(network)

    def read(rows: slice) -> dict[str, Tensor]:
        return {name: stem.values(stem.feeds(preprocessing.normalise(data.values[rows])))[name]}

    return in_batches(read, len(data), "Running the backbone")[name]


def unseen_logits(networks: Sequence[Network], features: Tensor, folds: Tensor) -> Moments:
    """The head `networks[k]` was trained on the photos whose fold is not k."""
    mean, variance = torch.empty(2, len(features), *networks[0].output.shape)
    for fold, network in enumerate(networks):
        rows = folds == fold
        known = {name: Moments(features[rows]) for name in stem_outputs(network)}
        logits = run_moments(network, known, only=noisy_nodes(network))[network.output.name]
        mean[rows], variance[rows] = logits.mean, logits.variance_or_zero()
    return Moments(mean, variance)
