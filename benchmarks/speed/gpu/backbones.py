"""Bundles of ResNet-50 and of DINOv2-small's layers. Random weights cost the same, and need no download."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from ap2serve.bundle.preprocessing import Preprocessing
from ap2zoo.data.images import Pixels
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish.assembly import assemble
from ap2zoo.publish.calibrating import CalibrationOptions, calibrate
from ap2zoo.publish.classifier import Classifier, made_up_pictures
from ap2zoo.publish.writing import write_bundle
from ap2zoo.tasks.classification import CLASSIFICATION

CLASSES = 10


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        narrow = convolution(inputs, width, 1), nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU()
        self.branch = nn.Sequential(*narrow, convolution(width, 4 * width, 1))
        nn.init.constant_(
            self.branch[-1][1].weight, 0.2
        )  # as after training; at 1, rounding grows in every block
        self.skip = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return torch.relu(self.branch(x) + self.skip(x))


def resnet(stages=((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))):
    """It has no dropout, and so gets a posterior."""
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, stride in stages:
        for place in range(count):
            layers.append(Bottleneck(inputs, width, 1 if place else stride))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.out, self.scales = nn.Linear(width, width), nn.Parameter(torch.rand(2, width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        normed = self.norm(x)
        heads = (layer(normed).reshape(x.shape[0], x.shape[1], -1, 64).transpose(1, 2) for layer in self.qkv)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)) * self.scales[0]
        return x + self.mlp(x) * self.scales[1]


class Dinov2(nn.Module):
    """With dropout in its head alone."""

    def __init__(self, width=384, depth=12, patches=256):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, width, 14, 14), nn.LayerNorm(width)
        self.token, self.positions = (nn.Parameter(torch.randn(1, n, width) / 4) for n in (1, patches + 1))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * width, CLASSES))

    def forward(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), patches], 1) + self.positions
        tokens = self.norm(self.blocks(tokens))
        return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


MODELS = {"resnet-50": (resnet, 224), "dinov2-small": (Dinov2, 224)}
TINY = {"resnet": (partial(resnet, [(8, 2, 1), (16, 1, 2)]), 32), "dinov2": (partial(Dinov2, 128, 2, 4), 28)}


def export(make, side, folder):
    """Into a folder for each precision, after a short calibration on made-up pictures."""
    torch.manual_seed(0)
    preprocessing = Preprocessing(input_shape=(3, side, side), mean=(0.5,) * 3, std=(0.29,) * 3)
    pixels, model = made_up_pictures(preprocessing, 24), make()
    torch.optim.swa_utils.update_bn([torch.from_numpy(preprocessing.normalise(pixels[:8]))], model)
    network = simplify(trace(model.eval(), preprocessing.input_shape))
    classifier = Classifier(
        network, CLASSIFICATION, preprocessing, list(map(str, range(CLASSES))), input_noise=False
    )
    for precision in ("float32", "float16"):
        ready = calibrate(
            classifier, Pixels(pixels, None), CalibrationOptions(effort=1e-3, precision=precision)
        )
        write_bundle(assemble(ready, folder / precision), folder / precision)


if __name__ == "__main__":  # for tests/cuda_stand_in, whose environment has no torch
    for name, model in TINY.items():
        export(*model, Path(sys.argv[1], name))
