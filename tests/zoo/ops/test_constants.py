"""Tensors that a model fills for itself, whatever the number of its input's axes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ap2zoo
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_plain


class Filling(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.hidden, self.out = nn.Linear(inputs, 4), nn.Linear(41, 1)

    def forward(self, x):
        h = F.dropout(self.hidden(x.flatten(1)), 0.1, self.training)
        like = [torch.ones_like(h), torch.zeros_like(h), torch.full_like(h, 3)]
        new = [h.new_ones(h.shape), h.new_zeros(h.shape), x.new_full((h.size(0), 4), -2)]
        sized = [torch.ones(x.shape[0], 1), torch.zeros(h.shape), torch.full(h.shape, 0.5)]
        return self.out(torch.cat([h, h * torch.ones_like(h), *like, *new, *sized], 1))


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 2, 2), (3, 2, 2, 2)])
@torch.no_grad()
def test_filled_tensors_are_the_models_own(shape):
    x = torch.randn(5, *shape)
    model = Filling(x[0].numel()).eval()
    network = trace(model, shape)
    torch.testing.assert_close(run_plain(network, {INPUT: x})[network.output.name], model(x))


def test_a_regression_with_filled_tensors_exports(tmp_path):
    """Export itself compares the graphs with torch and with the model."""
    rows = dict(zip("abcy", np.random.default_rng(0).normal(size=(4, 60)), strict=True))
    ap2zoo.export_regression(
        Filling(3), tmp_path, inputs=["a", "b", "c"], targets=["y"], calibration_data=rows
    )
    assert (tmp_path / "1" / "network.json").is_file()
