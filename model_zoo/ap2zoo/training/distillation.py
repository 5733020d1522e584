"""`--unlabelled`: the default head labels further photos, and a small network learns from its probabilities."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.errors import DataError
from ap2serve.text import counted
from ap2zoo.calibration.folds import features_of, unseen_logits, with_folds
from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import fingerprints
from ap2zoo.data.images import Images, Pixels, joined, presence
from ap2zoo.data.items import trained_rows, unseen, with_items
from ap2zoo.ir.network import Network
from ap2zoo.likelihood import Likelihood
from ap2zoo.lowering.stem import Stem
from ap2zoo.passes.simplify import simplify
from ap2zoo.training.cross_fitting import trained_heads
from ap2zoo.training.preparation import Prepared, backbone_for
from ap2zoo.training.recipe import Recipe

log = logging.getLogger(__name__)


def with_teacher(
    prepared: Prepared, data: DataSet, unlabelled: Images, teacher: Recipe, likelihood: Likelihood
) -> Prepared:
    """The training images gain the unlabelled ones, and their labels become probabilities.

    The teacher learns from the training images alone, and neither network sees a relative of the others.
    """
    _, preprocessing, labelled, validation = prepared
    if validation.groups is not None and unlabelled.groups is None:
        raise DataError(
            "The labelled photos declare their items, and the unlabelled ones do not, so an item could both train "
            "and certify. Name the items in the paths of both, and give --group-pattern."
        )
    extra = with_items(replace(unlabelled, labels=None).load(preprocessing, ()))
    leaks = _relatives(extra, validation)
    if data.test:
        leaks |= _relatives(extra, replace(data.test, labels=None).load(preprocessing, ()))
    if leaks.all():
        raise DataError(
            "Every unlabelled photo is related to one that certifies or tests. Give photos of other items."
        )
    log.info(
        "A head on %s labels %s. %d are left out, as relatives of those that certify or test.",
        *(teacher.arch, counted(int((~leaks).sum()), "further photo"), leaks.sum()),
    )
    images = joined([_unlabelled(labelled), _unlabelled(extra.take(np.flatnonzero(~leaks)))])
    network, own_preprocessing = backbone_for(data, teacher)
    network = simplify(network)
    features = features_of(network, Stem(network), own_preprocessing, images.load(own_preprocessing, ()))
    targets = teacher_labels(network, features, labelled, likelihood, teacher)
    training = replace(images.load(preprocessing, ()), labels=targets)
    return prepared._replace(training=training, validation=unseen(validation, fingerprints(training.values)))


def teacher_labels(
    network: Network, features: Tensor, labelled: Pixels, likelihood: Likelihood, recipe: Recipe
) -> NDArray[np.float32]:
    """The first rows are the labelled images, which keep their labels. The temperature is fitted out of fold."""
    own, others = features[: len(labelled)], features[len(labelled) :]
    labelled, labels = with_folds(labelled, own, recipe.seed), np.asarray(labelled.labels)
    *heads, final = trained_heads(network, own, labelled, likelihood, recipe.balance)
    answers = unseen_logits(heads, own, torch.from_numpy(np.asarray(labelled.folds))).mean
    temperature = fit_temperature([(answers[..., None], torch.from_numpy(labels))], likelihood)
    logits = unseen_logits([final], others, torch.zeros(len(others))).mean
    taught = likelihood.probabilities(logits / temperature).numpy()
    return np.concatenate([presence(labels, taught.shape[1]), taught], dtype=np.float32)


def _relatives(data: Pixels, of: Pixels) -> NDArray[np.bool_]:
    return trained_rows(data, fingerprints(of.values), [] if of.groups is None else list(of.groups))


def _unlabelled(data: Pixels) -> Images:
    """The teacher reads each file at its own size."""
    groups = None if data.groups is None else list(data.groups)
    if data.files is None:
        return Images([np.moveaxis(picture, 0, -1).squeeze() for picture in data.values], None, groups)
    return Images([Path(file) for file in data.files], None, groups)
