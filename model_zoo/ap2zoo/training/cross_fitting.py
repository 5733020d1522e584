"""Trains a head on a frozen backbone, and the heads of the folds that stand in for it when it is calibrated."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ap2zoo.calibration.folds import FOLDS, features_of, with_folds, without_leaks
from ap2zoo.calibration.parts import Parts, divide
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import fingerprints, relatives
from ap2zoo.data.images import Pixels
from ap2zoo.data.items import described, unseen
from ap2zoo.ir.network import Network
from ap2zoo.likelihood import Likelihood
from ap2zoo.publish.classifier import Classifier
from ap2zoo.training.linear_head import with_trained_head
from ap2zoo.training.preparation import check_items, loaded
from ap2zoo.training.recipe import Recipe

log = logging.getLogger(__name__)


def train_head(model: Classifier, data: DataSet, recipe: Recipe) -> tuple[Classifier, Parts]:
    """`model` has a linear head. A validation split of the user's own is never trained on."""
    main, validation = loaded(data, model.preprocessing)
    if validation:
        log.info(
            "Only the validation split certifies. Without one, every label would both train and certify."
        )
    else:
        check_items(main, data.classes)
    log.info("Running %s through the frozen backbone %s", described(main), recipe.arch)
    features = features_of(model.network, model.stem, model.preprocessing, main)
    if validation:
        training, parts = main, divide(validation, recipe.seed, may_cross_fit=True)
    else:
        training, parts = divide_for_head(main, features, recipe.seed)
        features = features[torch.from_numpy(np.isin(np.asarray(main.items), np.asarray(training.items)))]
    *heads, final = trained_heads(model.network, features, training, model.task.likelihood, recipe.balance)
    return replace(model, network=final, training=training, heads=heads, given_stem=model.stem), parts


def divide_for_head(data: Pixels, features: Tensor, seed: int) -> tuple[Pixels, Parts]:
    """The photos to train on, with their folds. Only plenty of items give up a held-out part."""
    data = without_leaks(with_folds(data, features, seed), relatives(data.values, fingerprints(data.values)))
    parts = divide(data, seed, may_cross_fit=True)
    if parts.guarantee == "cross-fitted":
        return data, parts
    training = data.take(np.flatnonzero(~np.isin(np.asarray(data.items), np.asarray(parts.held_out.items))))
    held_out = unseen(replace(parts.held_out, folds=None), fingerprints(training.values))
    return training, Parts(parts.fitting, held_out)


def trained_heads(
    network: Network, features: Tensor, data: Pixels, likelihood: Likelihood, balance: bool = False
) -> list[Network]:
    """One without each fold, if the photos have folds, and last the one that has seen them all."""
    labels, items, everything = np.asarray(data.labels), np.asarray(data.items), np.ones(len(data), bool)
    seen = [] if data.folds is None else [data.folds != fold for fold in range(FOLDS)]
    return [
        with_trained_head(
            network,
            features[rows],
            labels[rows],
            items[rows],
            likelihood,
            balance=balance,
            portion=float(rows.mean()),
        )
        for rows in tqdm([*seen, everything], "Training heads", leave=False, disable=None, delay=1)
    ]
