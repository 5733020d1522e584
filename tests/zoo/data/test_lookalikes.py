"""Shots of one part that were taken for several items stay in one fold, and strangers are left alone."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ap2zoo.calibration.folds import unseen_logits, with_folds
from ap2zoo.data.images import Pixels
from ap2zoo.data.lookalikes import lookalikes
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training.cross_fitting import trained_heads
from ap2zoo.training.preparation import split_for_training
from ap2zoo.training.recipe import Recipe


def photos(labels, items):
    return Pixels(np.zeros((len(items), 0), np.uint8), labels, items=items)


def split_parts():
    """Six shots of each of 60 parts, found as two items each. The labels can only be learned by heart."""
    random, rows = np.random.default_rng(0), np.arange(360)
    features = random.normal(size=(60, 200))[rows // 6] + 0.8 * random.normal(size=(120, 200))[rows // 3]
    return photos(rows // 6 % 2, rows // 3), features.astype(np.float32)


def test_a_part_that_was_split_does_not_vouch_for_itself():
    data, features = split_parts()
    data = with_folds(data, features := torch.from_numpy(features), 0)
    assert (np.ptp(data.folds.reshape(60, 6), axis=1) == 0).all()
    head = trace(nn.Sequential(nn.Dropout(0.2), nn.Linear(200, 2)), (200,))
    *heads, _ = trained_heads(head, features, data, SOFTMAX)
    answers = unseen_logits(heads, features, torch.from_numpy(data.folds)).mean.argmax(1).numpy()
    assert np.mean(answers == data.labels) < 0.65


def test_single_photos_and_declared_items_need_to_be_nearly_alike():
    data, features = split_parts()
    declared = replace(data, groups=data.items.astype(str).astype(object))
    assert len(set(lookalikes(declared, features))) == 120
    assert len(set(lookalikes(data.take(slice(0, None, 3)), features[::3]))) == 120
    assert len(set(lookalikes(photos(data.labels, np.arange(360)), features))) == 120


def test_lookalikes_never_take_most_of_a_class_nor_join_two():
    labels = np.arange(200) // 10
    features = np.eye(10)[labels // 2] + np.random.default_rng(0).normal(0, 0.01, (200, 10))
    found = lookalikes(photos(labels, np.arange(200)), features.astype(np.float32))
    assert np.bincount(found).max() == 2
    assert len(set(zip(found, labels, strict=True))) == len(set(found))


def test_views_that_the_hashes_took_for_two_items_stay_on_one_side_of_a_split():
    random, thing = np.random.default_rng(0), np.arange(400) // 4
    coarse = random.integers(60, 196, (100, 1, 8, 8)).repeat(4, 2).repeat(4, 3)
    pictures = (coarse[thing] + random.integers(-60, 60, (400, 1, 32, 32))).astype(np.uint8)
    data = Pixels(pictures, thing % 2, np.arange(400), items=np.arange(400) // 2)
    training, validation = split_for_training(data, "ab", Recipe(validation_share=0.4))
    assert not set(thing[training.files]) & set(thing[validation.files])
    assert len(set(validation.items)) == 80
