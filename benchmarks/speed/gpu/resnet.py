"""ResNet-50 with dropout in its head. Its weights are random, which costs the same and needs no download."""

import torch
from torch import nn

import ap2zoo


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        narrow = convolution(inputs, width, 1), nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU()
        self.branch = nn.Sequential(*narrow, convolution(width, 4 * width, 1))
        self.skip = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return torch.relu(self.branch(x) + self.skip(x))


def export(folder):
    torch.manual_seed(0)
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for place in range(count):
            layers.append(Bottleneck(inputs, width, 1 if place else stride))
            inputs = 4 * width
    model = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(inputs, 1000)
    )
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], model)  # for a trained network's scale
    classes = [str(index) for index in range(1000)]
    ap2zoo.export(
        model.eval(),
        folder,
        input_shape=(3, 224, 224),
        classes=classes,
        mean=0.5,
        std=0.29,
        input_noise=False,
    )
