"""The zoo's architectures. They are ordinary modules, with dropout after every block."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from ap2zoo.errors import ModelError


def convnet(input_shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    """Four convolutions and a small dense layer. Pooling comes before ReLU, where units are still Gaussian."""

    def block(inputs: int, outputs: int, pool: bool) -> nn.Module:
        layers = OrderedDict[str, nn.Module](conv=nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        if pool:
            layers["pool"] = nn.MaxPool2d(2)
        layers.update(norm=nn.BatchNorm2d(outputs), relu=nn.ReLU(), dropout=nn.Dropout(dropout))
        return nn.Sequential(layers)

    channels, height, width = input_shape
    dense = OrderedDict(
        flatten=nn.Flatten(),
        linear=nn.Linear(64 * (height // 8) * (width // 8), 96, bias=False),
        norm=nn.BatchNorm1d(96),
        relu=nn.ReLU(),
        dropout=nn.Dropout(dropout),
    )
    return nn.Sequential(
        OrderedDict(
            block1=block(channels, 32, pool=True),
            block2=block(32, 48, pool=False),
            block3=block(48, 64, pool=True),
            block4=block(64, 64, pool=True),
            dense=nn.Sequential(dense),
            classifier=nn.Linear(96, classes),
        )
    )


def lenet5(input_shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    """Appendix B.4, with stride 1: the printed stride of 2 does not give its 4·4·16 features."""
    channels, height, width = input_shape
    features = 16 * ((height - 12) // 4) * ((width - 12) // 4)
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 5), nn.LeakyReLU(), nn.MaxPool2d(2), nn.Dropout(dropout)),
        *(nn.Conv2d(6, 16, 5), nn.LeakyReLU(), nn.MaxPool2d(2), nn.Dropout(dropout), nn.Flatten()),
        *(nn.Linear(features, 120), nn.LeakyReLU(), nn.Dropout(dropout)),
        *(nn.Linear(120, 84), nn.LeakyReLU(), nn.Dropout(dropout)),
        nn.Linear(84, classes),
    )


def all_cnn(input_shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    """The All-CNN of appendix B.4, with batch norm, which export folds away."""
    layers: list[nn.Module] = []
    inputs = input_shape[0]
    kernels, strides = [3] * 7 + [1], [1, 1, 2, 1, 1, 2, 1, 1]
    for outputs, kernel, stride in zip([96] * 3 + [192] * 5, kernels, strides, strict=True):
        layers.append(nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False))
        layers += [nn.BatchNorm2d(outputs), nn.LeakyReLU(), nn.Dropout(dropout)]
        inputs = outputs
    return nn.Sequential(*layers, nn.Conv2d(inputs, classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Architecture(NamedTuple):
    build: Callable[[Sequence[int], int, float], nn.Module]
    smallest_side: int


ARCHITECTURES = {
    "convnet": Architecture(convnet, 8),
    "lenet5": Architecture(lenet5, 16),
    "all-cnn": Architecture(all_cnn, 4),
}


def build(name: str, input_shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    if name not in ARCHITECTURES:
        raise ModelError(
            f"There is no architecture {name!r}. Choose from {', '.join(ARCHITECTURES)}, "
            "or a pretrained backbone such as timm/resnet18.a1_in1k."
        )
    architecture = ARCHITECTURES[name]
    if min(input_shape[1:]) < architecture.smallest_side:
        raise ModelError(f"{name} needs images of {architecture.smallest_side} pixels a side. Raise --size.")
    return architecture.build(input_shape, classes, dropout)
