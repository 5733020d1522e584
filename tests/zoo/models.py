"""Small models as users write them, and short ways to export and run them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import ap2zoo
from ap2serve.backend.devices import choose_device
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_moments
from ap2zoo.moments.base import Moments
from ap2zoo.passes.simplify import simplify
from tests.zoo.shapes import CLASSES, SIDE

SHAPE = (1, SIDE, SIDE)


class Around(nn.Module):
    """A convolution, then `middle(self, x)`, then a linear layer."""

    def __init__(self, middle, **modules):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.middle = nn.Conv2d(1, 4, 3, stride=2), middle
        for name, module in modules.items():
            setattr(self, name, module)
        self.classifier = nn.LazyLinear(len(CLASSES))
        with torch.no_grad():
            self(images(2))

    def forward(self, x):
        return self.classifier(self.middle(self, self.conv(x)).flatten(1))


def dropped(model, x):
    return F.dropout(x, 0.2, model.training)


def images(count, seed=0):
    return torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(seed))


def export(model, out, **options):
    given = {"input_shape": SHAPE, "classes": CLASSES, "mean": [0.3], "std": [0.2], "input_noise": False}
    return ap2zoo.export(model, out, **given | options)


def runtime_of(version):
    return Runtime(open_bundle(version), choose_device("cpu", 1))


@torch.no_grad()
def propagated(model, x):
    """AP2's moments of the logits, with no calibration."""
    network = simplify(trace(model, x.shape[1:]))
    return run_moments(network, {INPUT: Moments(x)})[network.output.name]


@torch.no_grad()
def sampled(model, x, count=4000):
    """The model's own outputs with its noise on, as (samples, images, classes)."""
    torch.manual_seed(0)
    model.train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    return model(x.repeat(count, 1, 1, 1)).unflatten(0, (count, -1))


def assert_follows_sampling(model, tolerance=0.05):
    x = images(2)
    moments, samples = propagated(model, x), sampled(model, x)
    std = samples.std(0)
    assert ((moments.mean - samples.mean(0)).abs() / std).max() < 2 * tolerance
    np.testing.assert_allclose(moments.variance.sqrt(), std, rtol=tolerance)


@torch.no_grad()
def assert_ap1_is_the_model(runtime, model):
    x = images(5)
    np.testing.assert_allclose(
        runtime.run(x.numpy(), "ap1", calibration="none").probabilities, model.eval()(x).softmax(1), atol=1e-5
    )
