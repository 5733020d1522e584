"""LeNets with the paper's other units and noise, trained in plain torch, against their own sampling."""

import tempfile
from functools import partial
from pathlib import Path

import click
import torch
import torch.nn.functional as F
from torch import nn

from ap2zoo.data.sources import open_data
from benchmarks.own_model.against_torch import distances, show
from benchmarks.own_model.small import TRAINING_IMAGES, exported, save_unseen, tensors, trained


class NoisyKernel(nn.Conv2d):
    def forward(self, x):
        # In evaluation mode each row is a sample, and so needs weights of its own.
        parts = [x] if self.training else x.split(1)
        return torch.cat([F.conv2d(part, self.drawn(), self.bias) for part in parts])

    def drawn(self):
        return self.weight * (1 + 0.5 * torch.randn_like(self.weight))


def binary(x):
    p = x.sigmoid()
    return p + (torch.bernoulli(p) - p).detach()


# By name: the activation, the convolution's class, and how many of its channels make one.
UNITS = {
    "binary": (binary, nn.Conv2d, 1),
    "one-hot": (
        lambda x: F.gumbel_softmax(x.unflatten(1, (-1, 4)), hard=True, dim=2).flatten(1, 2),
        nn.Conv2d,
        1,
    ),
    "maxout": (lambda x: F.dropout(x.unflatten(1, (-1, 2)).amax(2), 0.2), nn.Conv2d, 2),
    "gaussian-dropout": (lambda x: x.relu() * (1 + 0.5 * torch.randn_like(x)), nn.Conv2d, 1),
    "weight-noise": (torch.relu, NoisyKernel, 1),
}


class LeNet(nn.Module):
    def __init__(self, activation, convolution, pieces):
        super().__init__()
        self.activation = activation
        self.blocks = nn.ModuleList(
            nn.Sequential(convolution(inputs, outputs * pieces, 5), nn.BatchNorm2d(outputs * pieces))
            for inputs, outputs in ((1, 8), (8, 16))
        )
        self.classifier = nn.Linear(256, 10)

    def forward(self, x):
        for block in self.blocks:
            x = F.avg_pool2d(self.activation(block(x)), 2)
        return self.classifier(x.flatten(1))


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(UNITS))
@click.option("--effort", default=0.25)
@click.option("--images", default=50, help="Test images to sample.")
def main(names, effort, images):
    data = open_data("fashion-mnist")
    inputs, labels = tensors(data.test, data.classes, 2000)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_unseen(data, folder)
        for name in names or UNITS:
            model = trained(partial(LeNet, *UNITS[name]), *tensors(data.main, data.classes, TRAINING_IMAGES))
            runtime = exported(model, name, data, folder, effort)
            accuracy = (runtime.run(inputs.numpy(), "ap2").probabilities.argmax(1) == labels.numpy()).mean()
            found = distances(runtime, model, inputs[:images].numpy(), 600, 150, [30])
            show(f"{name}: test accuracy of ap2 {accuracy:.1%}", found)


if __name__ == "__main__":
    main()
