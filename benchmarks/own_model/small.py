"""Trains small networks with standard dropout in plain torch, exports them, and compares AP2 with their sampling.

Exits with 1 unless AP2 is at least as close as 30 samples, and ap1 within 1e-4 of the model.
"""

import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import ap2zoo
from ap2serve.backend.devices import choose_device
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.data.sources import open_data
from benchmarks.own_model.against_torch import ap1_difference, distances, show

MEAN, STD = 0.286, 0.353
TRAINING_IMAGES, CALIBRATION_IMAGES, EPOCHS = 12_000, 3000, 4


class LeNet(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.conv1, self.conv2, self.spatial = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5), dropout(0.2)
        self.fc1, self.fc2, self.fc3 = nn.Linear(256, 120), nn.Linear(120, 84), nn.Linear(84, 10)
        self.dense = nn.Dropout(0.2)

    def forward(self, x):
        x = self.spatial(F.max_pool2d(F.relu(self.conv1(x)), 2))
        x = self.spatial(F.max_pool2d(F.relu(self.conv2(x)), 2))
        x = self.dense(F.relu(self.fc1(x.flatten(1))))
        return F.log_softmax(self.fc3(self.dense(F.relu(self.fc2(x)))), dim=1)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Dropout2d(0.2), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


def residual():
    stem = nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    blocks = Block(16, 16, 1), Block(16, 32, 2), Block(32, 32, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


MODELS = {
    "lenet": lambda: LeNet(nn.Dropout),
    "lenet-channels": lambda: LeNet(nn.Dropout2d),
    "residual": residual,
}


def tensors(images, classes, count):
    inputs = (np.stack(images.sources[:count])[:, None].astype(np.float32) / 255 - MEAN) / STD
    return torch.from_numpy(inputs), torch.tensor([classes.index(label) for label in images.labels[:count]])


def trained(build, inputs, labels):
    torch.manual_seed(0)
    model = build().to(memory_format=torch.channels_last)
    batches = torch.cat([torch.randperm(len(inputs)) for _ in range(EPOCHS)]).split(64)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.006, len(batches))
    for rows in batches:
        optimiser.zero_grad()
        F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def save_unseen(data, folder):
    (folder / "unseen").mkdir()
    for index, pixels in enumerate(data.main.sources[-CALIBRATION_IMAGES:]):
        Image.fromarray(pixels).save(folder / "unseen" / f"{index}.png")


def exported(model, name, data, folder, effort):
    options = {
        "mean": MEAN,
        "std": STD,
        "calibration_data": folder / "unseen",
        "input_noise": False,
        "effort": effort,
    }
    version = ap2zoo.export(model, folder / name, input_shape=(1, 28, 28), classes=data.classes, **options)
    return Runtime(open_bundle(version), choose_device("cpu", torch.get_num_threads()))


def check(name, data, folder, effort, images):
    model = trained(MODELS[name], *tensors(data.main, data.classes, TRAINING_IMAGES))
    runtime = exported(model, name, data, folder, effort)
    inputs, labels = tensors(data.test, data.classes, 2000)
    accuracy = (runtime.run(inputs.numpy(), "ap1").probabilities.argmax(1) == labels.numpy()).mean()
    difference = ap1_difference(runtime, model, inputs.numpy())
    found = distances(runtime, model, inputs[:images].numpy(), 600, 150, [30])
    show(f"{name}: test accuracy {accuracy:.1%}, ap1 within {difference:.1e}", found)
    return difference <= 1e-4 and all(found["ap2"][key] <= found["30 samples"][key] for key in ("kl", "std"))


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(MODELS))
@click.option("--effort", default=0.25)
@click.option("--images", default=200, help="Test images to sample.")
def main(names, effort, images):
    data = open_data("fashion-mnist")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_unseen(data, folder)
        missed = [name for name in names or MODELS if not check(name, data, folder, effort, images)]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
