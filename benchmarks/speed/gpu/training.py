"""A step of `ap2 train` on All-CNN: its gradient against the CPU's, and its time."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ap2zoo.commands.common import torch_device
from ap2zoo.data.sources import open_data
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training.learner import Learner
from ap2zoo.training.preparation import prepare
from ap2zoo.training.recipe import Recipe
from benchmarks.speed.gpu.machine import DEVICE
from benchmarks.speed.report import verdict

ROWS = np.arange(128)


def noise_images(folder):
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(400, 32, 32, 3), dtype=np.uint8)
    ):
        (folder / str(index % 10)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index % 10}/{index}.png")
    return open_data(folder)


def gradient(learner):
    learner.step(0, ROWS[:16], 0.0)
    return torch.cat([w.grad.flatten().cpu() for w in learner.weights.values() if w.requires_grad])


def main(device=DEVICE, width=1.0):
    device, recipe = torch_device(device), Recipe(arch="all-cnn", width=width)
    with tempfile.TemporaryDirectory() as folder:
        prepared = prepare(noise_images(Path(folder)), recipe)
    learner = Learner(prepared, recipe, SOFTMAX, device, False)
    found, expected = gradient(learner), gradient(Learner(prepared, recipe, SOFTMAX, "cpu", False))
    error = float((found - expected).norm() / expected.norm())
    print(f"The gradient is within {error:.1e} of the CPU's, and 1e-2 is allowed: {verdict(error < 0.01)}.")
    for steps in (1, 1 if device == "cpu" else 20):  # the first round only warms
        start = time.perf_counter()
        float(sum(learner.step(0, ROWS, 0.0) for _ in range(steps)))  # reading the loss waits for the GPU
    step_ms = 1000 * (time.perf_counter() - start) / steps
    print(f"A step of {len(ROWS)} images with analytic dropout takes {step_ms:.1f} ms.")
    return not error < 0.01


if __name__ == "__main__":
    sys.exit(main())
