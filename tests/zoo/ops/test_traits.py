"""What an op declares of itself, against what its plain rule does."""

import pytest
import torch

from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.op import OPS, Elementwise, Moving, Noise, Op
from ap2zoo.ir.run import bind
from tests.zoo.ops.test_layers import SHAPE, SideBySide, pytestmark  # noqa: F401


class WithStep(SideBySide):
    def forward(self, x):
        return super().forward(x).sign()


@pytest.fixture(scope="module")
def network():
    return trace(WithStep(), SHAPE)


def uses(network, name):
    """Each node of this op, as a function, with inputs whose units rise from one row to the next."""
    sites = [site for site, node in enumerate(network.nodes) if node.op == name]
    assert sites, f"Add a layer that uses {name} to test_layers.py."
    for site in sites:
        node, layer = network.nodes[site], bind(network, site)
        ramp = torch.linspace(-8, 8, 321)
        inputs = [(ramp + torch.rand(*network.shape_of(x), 1)).movedim(-1, 0) for x in node.inputs]
        yield node, lambda *x, layer=layer: OPS[name].plain(layer, *x), inputs


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if isinstance(op, Elementwise)])
def test_an_elementwise_op_is_as_it_says(network, name):
    torch.manual_seed(0)
    op = OPS[name]
    for node, plain, inputs in uses(network, name):
        output = plain(*inputs)
        if op.rising(node):
            assert output.diff(dim=0).min() > -1e-6
        if op.passes_masks:
            for factor in (0, 1.25):
                torch.testing.assert_close(plain(*(x * factor for x in inputs)), output * factor)
        # A finer step of the input shrinks the output's largest step, unless the function jumps.
        ratio = output.diff(dim=0).abs().max() / output[::4].diff(dim=0).abs().max()
        assert op.steps == (ratio > 0.9)


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if isinstance(op, Moving)])
def test_a_moving_op_repeats_no_unit(network, name):
    kept = []
    for _, plain, (x,) in uses(network, name):
        moved = plain(torch.arange(x[0].numel()).reshape(x[:1].shape))
        assert moved.unique().numel() == moved.numel()
        kept.append(moved.numel() == x[0].numel())
    assert OPS[name].keeps_all == all(kept)


@pytest.mark.parametrize(("kind", "trait"), [(Op, "steps"), (Elementwise, "rising"), (Noise, "describe")])
def test_a_trait_cannot_be_left_out(kind, trait):
    with pytest.raises(TypeError, match=trait):
        kind(plain=None, moments=None)
