"""A tiny multi-label data set: a bright bar in each of three directions, or not."""

import csv

import numpy as np
from PIL import Image

from tests.zoo.shapes import CLASSES, SIDE


def tagged(count, seed):
    """Pixels, and booleans (images, classes)."""
    random = np.random.default_rng(seed)
    labels = random.random((count, 3)) < 0.4
    rows, columns = np.indices((SIDE, SIDE))
    lines = np.stack([rows, rows - columns + SIDE // 2, columns]) == random.integers(4, 7, (count, 3, 1, 1))
    bright = (lines * (labels * random.uniform(40, 150, labels.shape))[..., None, None]).max(1)
    return (60 + bright + random.normal(0, 25, bright.shape)).clip(0, 255).astype(np.uint8), labels


def label_file(folder, count, seed=1):
    """With a column of 0 and 1 for each class."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["image", *CLASSES])
        for index, (pixels, labels) in enumerate(zip(*tagged(count, seed), strict=True)):
            Image.fromarray(pixels).save(folder / f"{index}.png")
            rows.writerow([f"{index}.png", *labels.astype(int)])
    return folder / "labels.csv"
