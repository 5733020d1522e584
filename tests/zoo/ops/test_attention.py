"""Transformers against their own samples, drawn by torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.op import OPS, Layer
from ap2zoo.ir.run import TorchSampler, run_moments, run_plain
from ap2zoo.moments.base import Moments
from ap2zoo.ops import attention, tokens
from ap2zoo.passes.simplify import simplify
from tests.zoo.models import SHAPE, images, sampled
from tests.zoo.tiny_vit import HEADS, TOKENS, WIDTH, Block, Pooled, TokensFirst, Transformer

BLOCKS = {
    "scaled_dot_product_attention": lambda: [Block(), Block()],
    "spelt out": lambda: [Block(fused=False), Block(fused=False)],
    "dropout of the weights alone": lambda: [Block(rate=0, attention_rate=0.2), Block(0, 0)],
    "stochastic depth": lambda: [Block(0, 0, depth_rate=0.1), Block(0, 0, depth_rate=0.1)],
    "torch's layer": lambda: [nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True)],
    "torch's encoder, tokens first": lambda: [TokensFirst(norm_first=True, activation="gelu")],
    "a learnt query and a mask": lambda: [Pooled()],
}


@pytest.mark.parametrize("name", BLOCKS)
@torch.no_grad()
def test_each_way_to_write_a_transformer_follows_its_sampling(name):
    torch.manual_seed(0)
    model, x = Transformer(*BLOCKS[name]()), images(4)
    network = simplify(trace(model, SHAPE))
    assert not {"opaque", "product", "softmax"} & {node.op for node in network.nodes}
    logits, truth = network.output.name, sampled(model, x, 1000)
    torch.testing.assert_close(run_plain(network, {INPUT: x})[logits], model.eval()(x), atol=1e-5, rtol=0)

    ours = run_plain(network, {INPUT: x.repeat(1000, 1, 1, 1)}, TorchSampler())[logits].unflatten(
        0, (1000, -1)
    )
    assert ((ours.mean(0) - truth.mean(0)) / truth.std(0)).abs().max() < 0.17
    np.testing.assert_allclose(ours.std(0), truth.std(0), rtol=0.15)

    moments = run_moments(network, {INPUT: Moments(x)})[logits]
    assert ((moments.mean - truth.mean(0)) / truth.std(0)).abs().mean() < 0.15
    tolerance = (
        0.4 if name == "stochastic depth" else 0.2
    )  # all units share that noise; calibration amends it
    np.testing.assert_allclose(moments.variance.mean().sqrt(), truth.var(0).mean().sqrt(), rtol=tolerance)


def gaussian(*shape, std):
    mean, stds = torch.randn(1, *shape), std * (0.5 + torch.rand(1, *shape))
    return Moments(mean, stds.square() if std else None), mean + stds * torch.randn(20_000, *shape)


@pytest.mark.parametrize(
    ("stds", "rate"),
    [((0, 0, 0.5), 0), ((0, 0, 0), 0.3), ((0, 0, 0.5), 0.3), ((0, 0.05, 0), 0)],
    ids=["values", "weights", "both", "keys"],
)
def test_attention_follows_each_kind_of_noise(stds, rate):
    torch.manual_seed(0)
    (query, q), (key, k), (value, v) = (gaussian(2, 4, 3, std=std) for std in stds)
    samples = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, scale=0.7)
    found = attention.attend(query, key.map(lambda values: values.mT), value, scale=0.7, rate=rate)
    assert ((found.mean - samples.mean(0)) / samples.std(0)).abs().max() < 0.1
    np.testing.assert_allclose(found.variance[0].sqrt(), samples.std(0), rtol=0.03)


def test_rank_1_keeps_the_variance_where_either_side_is_even():
    torch.manual_seed(0)
    weight, variance = torch.randn(6, 9) * torch.rand(9), torch.rand(2, 3, 9)

    def cheap(variance):
        layer = Layer({}, {"weight": weight, **tokens.factors_of_squares(weight)}, (3, 6), 0)
        return OPS["token_linear"].moments(layer, Moments(variance, variance)).variance

    even = variance[..., :1].expand(-1, -1, 9)
    torch.testing.assert_close(cheap(even), F.linear(even, weight.square()))
    torch.testing.assert_close(cheap(variance).sum(2), F.linear(variance, weight.square()).sum(2))


def test_the_cost_and_the_largest_tensor_count_every_pair_of_tokens():
    class Bare(nn.Module):
        def forward(self, x):
            tokens = x.reshape(-1, 1, 50, 2)
            return F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)[:, 0, 7]

    network = trace(Bare(), SHAPE)
    torch.testing.assert_close(run_plain(network, {INPUT: images(2)})[network.output.name], Bare()(images(2)))
    assert anatomy.largest_activation(network) == 50 * 50
    assert anatomy.cost(network) > 50 * 50 * (2 + 2) * 10


def test_weights_that_are_also_read_elsewhere_take_the_rules_of_their_parts():
    class Reporting(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(WIDTH, HEADS, 0.2, batch_first=True)

        def forward(self, x):
            mixed, weights = self.attention(x, x, x)
            return mixed + weights[:, :, TOKENS - 1 :]

    torch.manual_seed(0)
    model, x = Transformer(Reporting()), images(2)
    network = trace(model, SHAPE)
    assert [node.op for node in anatomy.noise_sources(network)] == ["dropout"]
    torch.testing.assert_close(run_plain(network, {INPUT: x})[network.output.name], model.eval()(x))
