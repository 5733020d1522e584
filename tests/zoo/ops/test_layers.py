"""Every layer with a rule, against torch's own result on samples of a Gaussian input."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_moments, run_plain
from ap2zoo.moments.base import Moments
from ap2zoo.passes.simplify import simplify
from tests.zoo.models import Around, assert_ap1_is_the_model, dropped, export, runtime_of
from tests.zoo.shapes import class_folders

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

SHAPE = (4, 4, 4)
SAMPLES = 10_000


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0.3, 0.5, generator=torch.Generator().manual_seed(parameter.numel()))
    return module


def added_in_place(x):
    y = x[:, :2] * 2
    y += x[:, 2:]
    return y.mul_(0.5).clamp_(max=1)


RAMP = torch.linspace(-1, 2, 4)

# For independent Gaussians these rules are exact, so only the samples' own error remains.
EXACT = {
    "relu6": nn.ReLU6(),
    "hardtanh": nn.Hardtanh(-0.5, 2, inplace=True),
    "clamp": lambda x: x.clamp(min=0.5),
    "abs": torch.abs,
    "prelu": randomised(nn.PReLU(4)),
    "prelu with one slope": nn.PReLU(),
    "hardsigmoid": F.hardsigmoid,
    "sum of two": lambda x: torch.sub(x[:, :2], x[:, 2:], alpha=2),
    "sum with itself": lambda x: x + x,
    "in place": added_in_place,
    "constants": lambda x: (1 - x) * RAMP.view(1, -1, 1, 1) / RAMP.exp() - RAMP,
    "a weight's item": lambda x: x * RAMP.max().item(),
    "broadcast": lambda x: x[:, :1] + RAMP.view(-1, 1, 1),
    "product": lambda x: x[:, :3] * x[:, 3:, :1, :1].expand_as(x[:, :3]),
    "maximum": lambda x: torch.max(*x.chunk(2, dim=1)),
    "concatenation": lambda x: torch.cat([x, torch.ones_like(x), -x], -1),
    "stack and split": lambda x: torch.stack(x.split([2, 2], 2)[::-1], 1),
    "permutes": lambda x: x.permute(0, 2, 3, 1).reshape(x.size(0), 8, -1).transpose(1, 2)[:, -1, 1::2],
    "means": lambda x: x.mean((2, 3)) + 0,
    "mean of channels": lambda x: x.mean(1, keepdim=True),
    "sum": lambda x: x.flatten(2).sum(-1),
    "matrix": lambda x: x @ RAMP.outer(RAMP + 1),
    "padding": nn.ConstantPad2d((1, 0, 2, -1), 0.5),
    "reflection": nn.ReflectionPad2d(1),
    "replication": nn.ReplicationPad2d((2, 0, 0, 1)),
    "circular padding": nn.CircularPad2d(1),
    "grouped convolution": nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2),
    "even kernel": nn.Conv2d(4, 2, (2, 3), padding="same"),
    "weight norm": nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 1)),
    "padded average": nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive average": nn.AdaptiveAvgPool2d((3, 2)),
    "enlarging average": nn.AdaptiveAvgPool2d(7),
}
APPROXIMATE = {
    "gelu": nn.GELU(),
    "tanh gelu": nn.GELU("tanh"),
    "silu": nn.SiLU(inplace=True),
    "hardswish": nn.Hardswish(),
    "sigmoid": torch.sigmoid,
    "tanh": lambda x: x.tanh(),
    "elu": nn.ELU(0.5),
    "selu": nn.SELU(),
    "softplus": nn.Softplus(2),
    "spelt-out silu": lambda x: x * x.sigmoid(),
    "spelt-out hardswish": lambda x: x * F.relu6(x + 3) / 6,
    "spelt-out gelu": lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x**3))),
    "overlapping maximum": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "adaptive maximum": nn.AdaptiveMaxPool2d(3),
    "global maximum": lambda x: x.amax((2, 3)),
    "maximum of channels": lambda x: x.max(1).values,
    "layer norm": randomised(nn.LayerNorm(SHAPE)),
    "group norm": randomised(nn.GroupNorm(2, 4)),
    "instance norm": nn.InstanceNorm2d(4),
}
LAYERS = EXACT | APPROXIMATE
# Of a unit's deviation, for its mean and its deviation. The series of gated units are weakest in the quiet tail.
SHARES = dict.fromkeys(("gelu", "tanh gelu", "hardswish"), (0.1, 0.2))
SHARES |= dict.fromkeys(("silu", "spelt-out silu"), (0.4, 0.2))


class SideBySide(nn.Module):
    """One trace serves all the layers."""

    def __init__(self):
        super().__init__()
        self.held = nn.ModuleList(layer for layer in LAYERS.values() if isinstance(layer, nn.Module))

    def forward(self, x):
        held = iter(self.held)
        layers = (next(held) if isinstance(layer, nn.Module) else layer for layer in LAYERS.values())
        return torch.cat([layer(x.clone()).flatten(1) for layer in layers], 1)


@pytest.fixture(scope="module")
def network():
    return simplify(trace(SideBySide(), SHAPE))


@pytest.fixture(scope="module")
def gaussian():
    random = torch.Generator().manual_seed(0)
    mean, std = 2.5 * torch.randn(1, *SHAPE, generator=random), 0.1 + torch.rand(1, *SHAPE, generator=random)
    noise = torch.randn(SAMPLES // 2, *SHAPE, generator=random)
    return Moments(mean, std.square()), mean + std * torch.cat([noise, -noise])


@pytest.fixture(scope="module")
def results(network, gaussian):
    """For each layer: the plain result, the mean and the variance."""
    x, _ = gaussian
    moments = run_moments(network, {INPUT: x})[network.output.name]
    plain = run_plain(network, {INPUT: x.mean})[network.output.name]
    sizes = [layer(x.mean.clone()).numel() for layer in LAYERS.values()]
    return dict(zip(LAYERS, torch.cat([plain, moments.mean, moments.variance]).split(sizes, 1), strict=True))


def assert_each_unit_follows(name, mean, variance, outputs):
    """A unit's tolerance is a share of its own deviation, and the samples' error for that unit."""
    std, pairs = outputs.std(0), SAMPLES // 2
    error_of_mean = std / pairs**0.5
    error_of_std = (outputs - outputs.mean(0)).square().std(0) / pairs**0.5 / (2 * std + 1e-12)
    mean_share, std_share = (0, 0) if name in EXACT else SHARES.get(name, (0.1, 0.1))
    # Where no sample left a flat piece, a tail that holds under one sample may still have this much.
    floor = torch.where(std < 1e-6, 4e-3, 5e-4 if name == "tanh gelu" else 1e-5)
    most = (0.04 if name in EXACT else 0.1) * std.max()
    for found, sampled, tolerance in (
        (mean, outputs.mean(0), mean_share * std + 4 * error_of_mean),
        (variance.sqrt(), std, std_share * std + 4 * error_of_std),
    ):
        np.testing.assert_array_less((found - sampled).abs(), (tolerance + floor).clamp(max=most))


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_layer_follows_sampling(name, gaussian, results):
    (x, samples), (plain, mean, variance) = gaussian, results[name]
    np.testing.assert_allclose(plain, LAYERS[name](x.mean.clone()).flatten(), atol=1e-5)
    outputs = LAYERS[name](samples.clone()).flatten(1).double()
    assert_each_unit_follows(name, mean, variance, outputs)

    # The comparison itself must notice a quiet unit that has lost its variance.
    std = outputs.std(0)
    quietest = torch.where(std > 0.02 * std.max(), std, torch.inf).argmin()
    with pytest.raises(AssertionError):
        assert_each_unit_follows(name, mean, variance.index_fill(0, quietest, 0), outputs)


@pytest.mark.parametrize("size", [0, 1, 100])
def test_no_variance_gives_the_plain_layer_and_finite_gradients(network, gaussian, size):
    mean = (gaussian[0].mean * size).requires_grad_()
    variance = torch.zeros_like(mean, requires_grad=True)
    found = run_moments(network, {INPUT: Moments(mean, variance)})[network.output.name]
    plain = run_plain(network, {INPUT: mean})[network.output.name]
    torch.testing.assert_close(found.mean, plain, atol=1e-3, rtol=1e-5)
    assert 0 <= found.variance.min() <= found.variance.max() < 1e-6 * max(size, 1)
    assert all(
        g.isfinite().all() for g in torch.autograd.grad((found.mean + found.variance).sum(), (mean, variance))
    )


def test_every_layer_exports_and_calibrates(tmp_path):
    """Export itself compares each graph with torch, and refuses one that differs."""
    model = Around(
        lambda m, x: m.layers(m.channels(dropped(m, x))), layers=SideBySide(), channels=nn.Dropout2d(0.1)
    )
    version = export(
        model, tmp_path / "all", calibration_data=class_folders(tmp_path / "data", 45), effort=1e-4
    )
    assert_ap1_is_the_model(runtime_of(version), model)
