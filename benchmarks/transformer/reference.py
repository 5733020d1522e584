"""What the benchmark computes once and keeps in a folder: the photos, each head, and the model's own samples."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.transformer import dinov2

FOLDER = Path("build/transformer")
HEAD_PHOTOS = 2000
TEST_PHOTOS = {4: 200, 12: 100}  # by the number of noisy blocks
_ROUND = 50  # samples of each image in one file, so that an interrupted run resumes


def shuffled(images):
    return images.take(np.random.default_rng(0).permutation(len(images)))


def model(noisy_blocks, data):
    file = FOLDER / f"head-{noisy_blocks}.pt"
    if not file.exists():
        photos = shuffled(data.main).take(np.arange(HEAD_PHOTOS)).load(dinov2.PREPROCESSING, data.classes)
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(dinov2.fit_classifier(dinov2.classifier(noisy_blocks), photos), file)
    return dinov2.classifier(noisy_blocks, torch.load(file))


def test_photos(noisy_blocks, data):
    rows = np.arange(TEST_PHOTOS[noisy_blocks])
    return shuffled(data.test).take(rows).load(dinov2.PREPROCESSING, data.classes)


def samples(noisy_blocks, data, count):
    """Logits of the test photos, shaped (images, count, classes)."""
    files = [FOLDER / f"samples-{noisy_blocks}-{seed}.npy" for seed in range(count // _ROUND)]
    for seed, file in enumerate(files):
        if not file.exists():
            net, photos = model(noisy_blocks, data), test_photos(noisy_blocks, data)
            np.save(file, dinov2.sampled_logits(net, noisy_blocks, photos, _ROUND, seed))
    return np.concatenate([np.load(file) for file in files], 1)
