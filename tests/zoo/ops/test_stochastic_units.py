"""Steps, argmax, maxout, stochastic units and Gaussian noise as users write them, against their own samples."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2serve.tasks import open_bundle
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.draws import NoiseOff
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import TorchSampler, run_moments, run_plain
from ap2zoo.ir.storage import read_network
from ap2zoo.moments.base import Moments
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish import assembly
from tests.zoo.models import Around, dropped, export, images, runtime_of
from tests.zoo.shapes import class_folders

SHAPE = (4, 3, 3)
SAMPLES = 4000
RANDOM = torch.Generator().manual_seed(0)
# Alike, so that the pieces of a maxout are strongly correlated.
KERNEL = 0.2 * (torch.randn(1, 4, 2, 2, generator=RANDOM) + 0.5 * torch.randn(6, 4, 2, 2, generator=RANDOM))
MATRIX, BIAS = KERNEL.flatten(1), torch.linspace(-0.3, 0.3, 6)
SPREADS = torch.linspace(0.2, 1.5, 4).view(4, 1, 1)


def row(x):
    return x[:, :, :2, :2].flatten(1)


def straight_through(x):
    p = x.sigmoid()
    return p + (torch.bernoulli(p) - p).detach()


def noisy(weight, std=0.3):
    return weight + std * torch.randn_like(weight)


# For independent Gaussians these rules are exact, or nearly so.
EXACT = {
    "step": lambda x: (x > 0.5).float(),
    "step down": lambda x: (x <= SPREADS).type_as(x),
    "comparison": lambda x: (x[:, :2] >= x[:, 2:]).to(x.dtype),
    "heaviside": lambda x: torch.heaviside(x, torch.tensor(0.5)),
    "sign, straight through": lambda x: x + (x.sign() - x).detach(),
    "step with Gaussian noise": lambda x: (x - 2 * torch.randn_like(x) > 0).float(),
    "binary unit": lambda x: torch.bernoulli(x.sigmoid()),
    "binary unit by comparison": lambda x: (torch.rand_like(x) < x.sigmoid()).float(),
    "binary unit, straight through": straight_through,
    "Gaussian dropout": lambda x: x * (1 + 0.5 * torch.randn_like(x)),
    "Gaussian dropout in place": lambda x: x * torch.empty_like(x).normal_(2, 0.5),
    "Gaussian dropout as a sum": lambda x: x + x * SPREADS * torch.randn(x.shape),
    "Gaussian channel dropout": lambda x: x * (torch.randn(x.size(0), 4, 1, 1) / 2 + 1),
    "added noise": lambda x: torch.normal(x, 0.7),
    "added noise by channel": lambda x: 1 - torch.randn_like(x) * SPREADS + x,
    "weight noise": lambda x: F.linear(row(x), noisy(MATRIX), noisy(BIAS, 1)),
    "relative weight noise": lambda x: F.linear(row(x), MATRIX * (1 + torch.randn_like(MATRIX))),
    "weight noise on tokens": lambda x: F.linear(x, torch.normal(MATRIX[:, :3], 0.5)),
    "kernel noise": lambda x: F.conv2d(x, noisy(KERNEL, KERNEL.abs()), noisy(BIAS), stride=2, padding=1),
    "kernel noise in groups": lambda x: F.conv2d(x, noisy(KERNEL[:, :2]), dilation=2, groups=2),
    "maxout": lambda x: F.conv2d(x, KERNEL, BIAS).unflatten(1, (3, 2)).amax(2),
    "maxout of halves": lambda x: torch.max(*F.conv2d(x, KERNEL).chunk(2, 1)),
    "maxout of layers": lambda x: torch.maximum(F.linear(y := row(x), MATRIX[:3]), F.linear(y, MATRIX[3:])),
    "maxout of three": lambda x: F.linear(row(x), MATRIX, BIAS).view(-1, 3, 2).max(1).values,
}
APPROXIMATE = {
    "softmax": lambda x: x.softmax(1),
    "softmax over pixels": lambda x: x.flatten(2).softmax(-1),
    "argmax": lambda x: F.one_hot(x.argmax(1), 4).permute(0, 3, 1, 2).float(),
    "argmax by scatter": lambda x: torch.zeros_like(x).scatter_(2, x.max(2, keepdim=True).indices, 1),
    "one-hot unit": lambda x: F.gumbel_softmax(x, tau=0.5, hard=True, dim=1),
    "gated by a step": lambda x: x * (x > 0),
    "maximum of pixels": lambda x: F.conv2d(x, KERNEL).amax(3),
}
LAYERS = EXACT | APPROXIMATE


def draws(name):
    """torch draws weights once for a batch, so such a layer's samples come in many batches."""
    return 1000 if "weight" in name or "kernel" in name else SAMPLES


class SideBySide(nn.Module):
    def forward(self, x):
        return torch.cat([layer(x).flatten(1) for layer in LAYERS.values()], 1)


@pytest.fixture(scope="module")
def network():
    return simplify(trace(SideBySide(), SHAPE))


@pytest.fixture(scope="module")
def gaussian():
    random = torch.Generator().manual_seed(1)
    return Moments(torch.randn(1, *SHAPE, generator=random), 0.2 + torch.rand(1, *SHAPE, generator=random))


@pytest.fixture(scope="module")
@torch.no_grad()
def results(network, gaussian):
    """For each layer: AP1 and what it should be, AP2's moments, and our samples and the layer's own."""
    torch.manual_seed(0)
    x, output = gaussian.mean + gaussian.variance.sqrt() * torch.randn(SAMPLES, *SHAPE), network.output.name
    with NoiseOff():
        means = [layer(gaussian.mean).flatten(1) for layer in LAYERS.values()]
    own = [
        torch.cat([layer(part) for part in x.chunk(1 if draws(name) == SAMPLES else draws(name))])
        for name, layer in LAYERS.items()
    ]
    moments = run_moments(network, {INPUT: gaussian})[output]
    plain = run_plain(network, {INPUT: gaussian.mean})[output]
    ours = run_plain(network, {INPUT: x}, TorchSampler())[output]
    columns = (part.split([mean.numel() for mean in means], 1) for part in (plain, *moments[:2], ours))
    return dict(zip(LAYERS, zip(means, own, *columns, strict=True), strict=True))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_follows_its_own_sampling(name, results):
    expected, own, plain, mean, variance, ours = results[name]
    np.testing.assert_allclose(plain, expected, atol=1e-5)
    own = own.flatten(1)
    unit = own.std(0).max().item()
    chance = 5 / draws(name) ** 0.5  # five standard errors
    for found_mean, found_std, allowed in (
        (ours.mean(0), ours.std(0), chance),
        (mean[0], variance[0].sqrt(), 0.25 if name in APPROXIMATE else chance),
    ):
        np.testing.assert_allclose(found_mean, own.mean(0), atol=allowed * unit)
        np.testing.assert_allclose(found_std, own.std(0), atol=allowed * unit)


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize("size", [0, 1, 100])
def test_no_variance_leaves_values_and_gradients_finite(network, gaussian, size, paper):
    mean = (gaussian.mean * size).requires_grad_()
    variance = torch.zeros_like(mean, requires_grad=True)
    found = run_moments(replace(network, paper=paper), {INPUT: Moments(mean, variance)})[network.output.name]
    total = (found.mean + found.variance).sum()
    assert found.variance.min() >= 0
    assert all(value.isfinite().all() for value in (total, *torch.autograd.grad(total, (mean, variance))))


@pytest.mark.parametrize("paper", [False, True])
def test_no_constant_stays_on_the_cpu(network, gaussian, paper):
    """As on a GPU, torch refuses to mix the meta device's tensors with the CPU's."""
    moved = replace(network, weights={key: weight.to("meta") for key, weight in network.weights.items()})
    x = gaussian.map(lambda values: values.to("meta"))
    assert run_moments(replace(moved, paper=paper), {INPUT: x})[network.output.name].variance.is_meta
    assert run_plain(moved, {INPUT: x.mean}, TorchSampler())[network.output.name].is_meta


def test_all_pixels_of_a_sample_share_its_kernel(tmp_path):
    """On a blank picture all pixels are alike, so a difference of two has no noise, and their mean all of it."""

    class Model(nn.Module):
        def forward(self, x):
            y = F.conv2d(x, noisy(KERNEL[:1, :1], 0.5)).flatten(1)
            return torch.cat([y[:, :1], y.mean(1, keepdim=True), y[:, :1] - y[:, -1:]], 1)

    runtime = runtime_of(export(Model(), tmp_path))
    variances = runtime.run(np.ones((1, 1, 10, 10), np.float32), "mc-1000", seed=0).logit_variances[0]
    np.testing.assert_allclose(variances, [4 * 0.5**2, 4 * 0.5**2, 0], rtol=0.15, atol=1e-6)


def test_binary_units_learn_analytically():
    """`bernoulli` gives torch no gradient, but the moments have one."""
    x = images(32)
    labels = (x[:, 0, 4, 4] > 0).long()
    network = trace(Around(lambda m, x: torch.bernoulli(x.sigmoid())), x.shape[1:])
    optimiser = torch.optim.Adam([network.weights["conv.weight"].requires_grad_()], 0.3)
    losses = []
    for _ in range(20):
        logits = run_moments(network, {INPUT: Moments(x)})[network.output.name]
        losses.append(F.cross_entropy(logits.mean, labels))
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] - 0.05


def test_every_layer_calibrates_and_is_served_with_repeatable_samples(tmp_path, capsys):
    """Export itself compares each graph with torch, and `ap1` with the model, and refuses one that differs."""
    model = Around(lambda m, x: m.layers(x[:, :, :3, :3]), layers=SideBySide())
    data = class_folders(tmp_path / "data", 45)
    runtime = runtime_of(export(model, tmp_path / "all", calibration_data=data, effort=1e-4))
    x = images(3).numpy()
    together, alone, other = (
        runtime.run(rows, "mc-5", seed=seed).logit_means[-1] for rows, seed in ((x, 1), (x[2:], 1), (x, 2))
    )
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert np.abs(together - other).max() > 0.01
    assert "Gaussian weight noise with std 1 of each weight" in capsys.readouterr().out


def test_a_step_is_checked_on_other_pictures_before_export_gives_up(tmp_path, monkeypatch):
    tried = []

    def disagree(bundle, *_):
        tried.append(bundle.checks()["pixels"].tobytes())
        raise ModelError("disagrees")

    monkeypatch.setattr(assembly, "verify", disagree)
    with pytest.raises(ModelError, match="disagrees"):
        export(Around(lambda m, x: torch.bernoulli(x.sigmoid())), tmp_path)
    assert len(set(tried)) == 4


def test_a_unit_that_turns_hard_in_evaluation_mode_is_refused(tmp_path):
    model = Around(lambda m, x: torch.bernoulli(x.sigmoid()) if m.training else (x > 0).float())
    with pytest.raises(ModelError, match="each draw its mean"):
        export(model, tmp_path)


@torch.no_grad()
def test_a_bundle_keeps_the_paper_setting(tmp_path):
    def middle(m, x):
        pieces = m.other(dropped(m, x).relu()).unflatten(1, (2, 3)).amax(2)
        return F.max_pool2d(pieces, 3, 2, 1).softmax(1).sigmoid()

    model, x = Around(middle, other=nn.Conv2d(4, 6, 1)), images(2)
    version = export(model, tmp_path, paper=True)
    network = simplify(trace(model, x.shape[1:]))
    printed, default = (
        run_moments(replace(network, paper=paper), {INPUT: Moments(x)})[network.output.name].variance
        for paper in (True, False)
    )
    served = runtime_of(version).run(x.numpy(), "ap2", calibration="none").logit_variances
    np.testing.assert_allclose(served, printed, rtol=2e-3)
    assert not np.allclose(served, default, rtol=0.02, atol=0)
    assert read_network(open_bundle(version)).paper
