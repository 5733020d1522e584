"""A tiny data set that a network learns in seconds: a bright bar in one of three directions."""

import gzip

import numpy as np
from PIL import Image

CLASSES = ["across", "diagonal", "upright"]
SIDE = 10


def bars(count, seed):
    random = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    rows, columns = np.indices((SIDE, SIDE))
    lines = np.stack([rows, rows - columns + SIDE // 2, columns])[labels]
    bright = lines == random.integers(3, 8, (count, 1, 1))
    pixels = 60 + bright * random.uniform(20, 150, (count, 1, 1)) + random.normal(0, 25, bright.shape)
    return pixels.clip(0, 255).astype(np.uint8), labels.astype(np.uint8)


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    content = header + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def idx_folder(folder, train=900, test=150):
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("t10k", test)):
        pixels, labels = bars(count, seed=count)
        write_idx(folder / f"{split}-images-idx3-ubyte.gz", pixels)
        write_idx(folder / f"{split}-labels-idx1-ubyte", labels)
    return folder


def class_folders(folder, count, names=CLASSES, seed=1):
    for index, (pixels, label) in enumerate(zip(*bars(count, seed), strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / names[label] / f"{index}.png")
    return folder
