"""The zoo's architectures. They are ordinary modules, with dropout after every block."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import nn

from ap2zoo.errors import ModelError


class Plan(NamedTuple):
    input_shape: Sequence[int]
    classes: int
    dropout: float
    width: float = 1.0
    batch_norm: bool | None = None  # None leaves it to the architecture
    channel_dropout: float = 0.0

    def widths(self, *counts: int) -> list[int]:
        return [max(round(count * self.width), 1) for count in counts]

    def conv(self, inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Module:
        return nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=not self.batch_norm)

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        return nn.Linear(inputs, outputs, bias=not self.batch_norm)

    def map_dropout(self) -> nn.Module:
        """For feature maps. Dense layers always drop single units."""
        return nn.Dropout2d(self.channel_dropout) if self.channel_dropout else nn.Dropout(self.dropout)

    def norm(self, kind: Callable[[int], nn.Module], channels: int) -> list[nn.Module]:
        return [kind(channels)] if self.batch_norm else []


def convnet(plan: Plan) -> nn.Module:
    """Four convolutions and a small dense layer. Pooling comes before ReLU, where units are still Gaussian."""

    def ending(kind: Callable[[int], nn.Module], outputs: int, dropout: nn.Module) -> dict[str, nn.Module]:
        norm = {"norm": kind(outputs)} if plan.batch_norm else {}
        return {**norm, "relu": nn.ReLU(), "dropout": dropout}

    def block(inputs: int, outputs: int, pool: bool) -> nn.Module:
        layers = OrderedDict(conv=plan.conv(inputs, outputs, 3, padding=1))
        if pool:
            layers["pool"] = nn.MaxPool2d(2)
        return nn.Sequential(layers | ending(nn.BatchNorm2d, outputs, plan.map_dropout()))

    channels, height, width = plan.input_shape
    first, second, last, hidden = plan.widths(32, 48, 64, 96)
    dense = OrderedDict(flatten=nn.Flatten(), linear=plan.linear(last * (height // 8) * (width // 8), hidden))
    return nn.Sequential(
        OrderedDict(
            block1=block(channels, first, pool=True),
            block2=block(first, second, pool=False),
            block3=block(second, last, pool=True),
            block4=block(last, last, pool=True),
            dense=nn.Sequential(dense | ending(nn.BatchNorm1d, hidden, nn.Dropout(plan.dropout))),
            classifier=nn.Linear(hidden, plan.classes),
        )
    )


def lenet5(plan: Plan) -> nn.Module:
    """Appendix B.4, with stride 1: the printed stride of 2 does not give its 4·4·16 features."""
    channels, height, width = plan.input_shape
    layers: list[nn.Module] = []
    for outputs in plan.widths(6, 16):
        layers += [plan.conv(channels, outputs, 5), *plan.norm(nn.BatchNorm2d, outputs)]
        layers += [nn.LeakyReLU(), nn.MaxPool2d(2), plan.map_dropout()]
        channels = outputs
    layers.append(nn.Flatten())
    features = channels * ((height - 12) // 4) * ((width - 12) // 4)
    for outputs in plan.widths(120, 84):
        layers += [plan.linear(features, outputs), *plan.norm(nn.BatchNorm1d, outputs)]
        layers += [nn.LeakyReLU(), nn.Dropout(plan.dropout)]
        features = outputs
    return nn.Sequential(*layers, nn.Linear(features, plan.classes))


def all_cnn(plan: Plan, pooling: bool = False) -> nn.Module:
    """Appendix B.4. With `pooling` it is ConvPool-CNN-C, where max pooling takes the place of each stride."""
    layers: list[nn.Module] = []
    inputs = plan.input_shape[0]
    kernels, strides = [3] * 7 + [1], [1, 1, 2, 1, 1, 2, 1, 1]
    for outputs, kernel, stride in zip(plan.widths(*[96] * 3, *[192] * 5), kernels, strides, strict=True):
        layers.append(plan.conv(inputs, outputs, kernel, 1 if pooling else stride, kernel // 2))
        layers += [*plan.norm(nn.BatchNorm2d, outputs), nn.LeakyReLU(), plan.map_dropout()]
        if pooling and stride > 1:
            layers.append(nn.MaxPool2d(stride))
        inputs = outputs
    return nn.Sequential(*layers, nn.Conv2d(inputs, plan.classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Architecture(NamedTuple):
    build: Callable[[Plan], nn.Module]
    smallest_side: int
    batch_norm: bool  # unless the recipe chooses


ARCHITECTURES = {
    "convnet": Architecture(convnet, 8, True),
    "lenet5": Architecture(lenet5, 16, False),
    "all-cnn": Architecture(all_cnn, 4, True),
    "convpool-cnn-c": Architecture(partial(all_cnn, pooling=True), 4, True),
}


def build(name: str, plan: Plan) -> nn.Module:
    if name not in ARCHITECTURES:
        raise ModelError(
            f"There is no architecture {name!r}. Choose from {', '.join(ARCHITECTURES)}, "
            "or a pretrained backbone such as timm/resnet18.a1_in1k or hf/facebook/dinov2-small."
        )
    architecture = ARCHITECTURES[name]
    if min(plan.input_shape[1:]) < architecture.smallest_side:
        raise ModelError(f"{name} needs images of {architecture.smallest_side} pixels a side. Raise --size.")
    batch_norm = architecture.batch_norm if plan.batch_norm is None else plan.batch_norm
    return architecture.build(plan._replace(batch_norm=batch_norm))
