"""Each way to write dropout and stochastic depth, against the model's own samples."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.trace import trace
from tests.zoo.models import SHAPE, Around, assert_follows_sampling, dropped, export, runtime_of


def drawn_in_place(x):
    """As in timm and torchvision."""
    return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.8).div_(0.8)


def floored(x):
    return x.div(0.8) * (0.8 + torch.rand(x.shape[0], 1, 1, 1)).floor_()


def compared(x):
    return (torch.rand(x.size(0), 4) > 0.3).float()[:, :, None, None] * x / 0.7


def one_channel(mask):
    return lambda m, x: (x[:, 1:2] + mask(x[:, :1].relu())).mean((2, 3))


def channels(m, x):
    return F.dropout2d(x.relu(), 0.3, m.training)


NOISE = {
    "functional": dropped,
    "in place": lambda m, x: F.dropout(x, 0.4, m.training, inplace=True),
    "before ReLU": lambda m, x: F.dropout(x, 0.5).relu(),
    "by hand": lambda m, x: x * torch.bernoulli(torch.full_like(x, 0.6)) / 0.6,
    "channels, pooled": lambda m, x: F.adaptive_avg_pool2d(channels(m, x), 1),
    "channels, unevenly pooled": lambda m, x: F.adaptive_avg_pool2d(channels(m, x), 3),
    "channels, flattened": channels,
    "channels last, flattened": lambda m, x: channels(m, x).permute(0, 2, 3, 1),
    "channels, as tokens": lambda m, x: channels(m, x).flatten(2).transpose(1, 2).mean(1),
    "channels, before max pooling": lambda m, x: F.max_pool2d(F.dropout2d(x, 0.5, m.training), 2).relu(),
    "channels by hand": lambda m, x: compared(x.relu()).mean(3).mean(2),
    "a gate": lambda m, x: (x.relu() * dropped(m, x.amax((2, 3), keepdim=True).abs())).sum((2, 3)),
    "stochastic depth": one_channel(drawn_in_place),
    "stochastic depth by floor": one_channel(floored),
}


@pytest.mark.parametrize("name", NOISE)
def test_noise_follows_the_model_s_own_sampling(name):
    assert_follows_sampling(Around(NOISE[name]))


def test_sampling_from_a_bundle_drops_a_whole_branch_at_once(tmp_path, capsys):
    model = Around(lambda m, x: x + (drawn_in_place(x.relu()) if m.training else x.relu()))
    runtime = runtime_of(export(model, tmp_path))
    x = torch.ones(1, *SHAPE)
    single_samples = {
        runtime.run(x.numpy(), "mc-1", seed=seed).logit_means[0, 0].round(4) for seed in range(40)
    }
    assert single_samples == {
        value.round(4) for value in model(x.repeat(40, 1, 1, 1))[:, 0].detach().double().numpy()
    }
    assert "stochastic depth at rate 0.2" in capsys.readouterr().out


def used_twice(m, x):
    mask = torch.rand_like(x) < 0.5
    return x * mask + x.relu() * mask


@pytest.mark.parametrize(
    ("middle", "named"),
    [
        (lambda m, x: x * torch.randn_like(x).exp(), "exp, on Gaussian noise"),
        (lambda m, x: F.gumbel_softmax(x, dim=1), "exponential"),
        (lambda m, x: (torch.rand(len(x[0]), 1, 1) < x.sigmoid()).float(), "on random numbers"),
        (lambda m, x: F.conv2d(x, m.other.weight + torch.randn(1)), "a draw for each of its values"),
        (lambda m, x: x * torch.rand_like(x), "on random numbers"),
        (lambda m, x: F.alpha_dropout(x, 0.2, m.training), "alpha_dropout"),
        (lambda m, x: F.conv2d(x, F.dropout(m.other.weight, 0.5)), "dropout, on a weight"),
        (lambda m, x: x * torch.bernoulli(m.other.bias.sigmoid()).view(4, 1, 1), "differs between units"),
        (used_twice, "used twice"),
    ],
)
def test_other_noise_is_refused_even_before_the_first_dropout(middle, named):
    model = Around(lambda m, x: dropped(m, middle(m, x)), other=nn.Conv2d(4, 4, 1))
    with pytest.raises(ModelError, match=named):
        trace(model, SHAPE)
