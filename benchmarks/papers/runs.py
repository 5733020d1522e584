"""What the reproductions share: training with checkpoints, and where results go."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from ap2zoo.commands.common import torch_device
from ap2zoo.data.sources import open_data
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import loop
from ap2zoo.training.preparation import prepare

RESULTS = Path("build/papers")
FIGURES = Path("docs/figures")


class Run:
    """A trained network, not yet simplified, so that its layers are in the paper's order."""

    def __init__(self, name, data, recipe, device="cpu", images=None, test_images=None):
        self.device = torch_device(device)
        data_set = open_data(data)
        data_set = replace(
            data_set, main=_some(data_set.main, images), test=_some(data_set.test, test_images)
        )
        prepared = prepare(data_set, recipe)
        self.preprocessing, self.validation = prepared.preprocessing, prepared.validation
        self.test = data_set.test.load(self.preprocessing, data_set.classes)
        folder = RESULTS / name
        folder.mkdir(parents=True, exist_ok=True)
        history = folder / "history.jsonl"

        def record(progress):
            with history.open("a") as file:
                print(json.dumps(progress._asdict()), file=file)

        compiled = self.device == "cuda"
        self.network = loop.train(
            prepared, recipe, SOFTMAX, folder, self.device, compiled=compiled, report=record
        )
        # A later run's entry replaces an earlier one's.
        entries = {entry["epoch"]: entry for entry in map(json.loads, history.read_text().splitlines())}
        self.history = [entries[epoch] for epoch in sorted(entries) if epoch <= recipe.all_epochs]

    def inputs(self, pixels, count=None):
        """All of them in order, or so many at random."""
        rows = slice(None) if count is None else shuffled(len(pixels))[:count].numpy()
        return torch.from_numpy(self.preprocessing.normalise(pixels.values[rows])).to(self.device)


def _some(images, count):
    return images if count is None else images.take(shuffled(len(images))[:count].numpy())


def shuffled(count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def save_figure(figure, name):
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=80)
