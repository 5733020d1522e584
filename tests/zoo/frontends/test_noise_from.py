"""`noise_from`, and the refusals that propose it."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.trace import trace_with_ending
from ap2zoo.ir.anatomy import described_noise
from tests.zoo.models import SHAPE, Around, export, images, runtime_of, sampled
from tests.zoo.tiny_vit import Block, Transformer


def test_a_refusal_begins_with_the_layer_that_works(tmp_path):
    """The stem then holds the layer with no rule, and hands over its tokens."""
    torch.manual_seed(0)
    model = Transformer(Block(depth_rate=0.2, activation=nn.Mish), Block())
    with pytest.raises(ModelError) as refusal:
        export(model, tmp_path)
    # The first block's last dropout comes after its Mish, and is kept.
    assert re.match(r"--noise-from (\S+) would work", str(refusal.value))[1] == "blocks.0.mlp"
    runtime, x = runtime_of(export(model, tmp_path, noise_from="blocks.0.mlp")), images(2)

    first = model.blocks[0]
    first.attention[1].drop.p = first.attention[2].p = 0
    first.register_forward_pre_hook(lambda block, _: setattr(block, "keep", 1))
    first.mlp.register_forward_pre_hook(lambda *_: setattr(first, "keep", 0.8))
    truth = sampled(model, x, 2000).std(0)
    np.testing.assert_allclose(np.sqrt(runtime.run(x.numpy(), "mc-2000").logit_variances), truth, rtol=0.1)


def stages():
    """The first dropout is on even in evaluation mode."""
    layers = nn.ModuleList(nn.Sequential(nn.Dropout(rate), nn.Tanh()) for rate in (0.1, 0.2))
    return Around(lambda m, x: m.stages[1](m.stages[0](F.dropout(x, 0.5))), stages=layers)


@pytest.mark.parametrize(
    ("layer", "kept"),
    [("stages", ["stages.0.0", "stages.1.0"]), ("stages.0.1", ["stages.1.0"]), ("1.0", ["stages.1.0"])],
)
def test_only_the_noise_from_the_layer_on_is_kept(layer, kept):
    network = trace_with_ending(stages(), SHAPE, layer).network
    assert list(described_noise(network)) == kept


def drawing(m, x):
    return m.drop(x + torch.randn_like(x))


@pytest.mark.parametrize(
    ("model", "layer", "message"),
    [
        (stages, "stage.1", "no layer called 'stage.1'.*stages.1"),
        (stages, "0", "several layers"),
        (stages, "classifier", "leaves no noise"),
        (lambda: Around(drawing, drop=nn.Dropout()), "drop", "draws noise in evaluation mode too"),
        (lambda: Around(drawing, drop=nn.Dropout(), idle=nn.Dropout()), "idle", "do not depend on idle"),
    ],
)
def test_a_layer_that_cannot_serve_is_named(model, layer, message):
    with pytest.raises(ModelError, match=message):
        trace_with_ending(model(), SHAPE, layer)


def test_none_is_proposed_where_none_would_work():
    model = Around(
        lambda m, x: m.block(x), block=nn.Sequential(nn.Dropout(), nn.Tanh(), nn.Dropout(), nn.Mish())
    )
    with pytest.raises(ModelError, match=r"^These layers have no moment rule"):
        trace_with_ending(model, SHAPE)
