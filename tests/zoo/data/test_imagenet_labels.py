"""Folders for a model that brings ImageNet's class names."""

import numpy as np
import pytest

from ap2serve.errors import DataError
from ap2serve.format.preprocessing import Preprocessing
from ap2zoo.data.images import Images

CLASSES = ["tench, Tinca tinca", "maillot", "maillot, tank suit"]


def indices(*labels):
    images = Images([np.zeros((2, 2), np.uint8)] * len(labels), labels)
    return images.load(Preprocessing(input_shape=(1, 2, 2), mean=[0], std=[1]), CLASSES).labels.tolist()


def test_a_first_synonym_names_its_class():
    assert indices("maillot, tank suit", "tench", "maillot") == [2, 0, 1]


def test_wordnet_s_numbers_are_understood_only_if_all_are_there():
    assert indices("n03710721", "n01440764", "n03710637") == [2, 0, 1]
    with pytest.raises(DataError, match=r"(?s)does not know.*ap2 train.*without labels"):
        indices("n03710721", "n01440764")
