"""With no example input, `insert_dropout` finds the layer that gives the logits."""

import pytest
import torch
from torch import nn

import ap2zoo
from ap2zoo.errors import ModelError


class HeadFirst(nn.Module):
    """Declares its layers against the order in which they run."""

    def __init__(self, run):
        super().__init__()
        self.head, self.side = nn.Linear(8, 3), nn.Linear(8, 2)
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
        self.run = run

    def forward(self, x, features_only=False):
        return self.body(x) if features_only else self.run(self, x)


def asserting(m, x):
    batch, channels, _, _ = x.shape
    assert channels == 1
    return m.head(m.body(x).view(batch, -1))


def raising(m, x):
    if x.ndim != 4:
        raise ValueError
    return m.head(m.body(x))


def sized(m, x):
    assert len(x.shape) == 4
    return m.head(m.body(x).view(len(x), -1))


FORWARDS = {
    "plain": lambda m, x: m.head(m.body(x)),
    "a second output": lambda m, x: (m.head(m.body(x)), m.side(m.body(x))),
    "named outputs": lambda m, x: {"side": m.side(m.body(x)), "logits": m.head(m.body(x))},
    "asserting": asserting,
    "raising": raising,
    "sized": sized,
}


def widths_dropped(model):
    """What each dropout gets in a real pass."""
    seen = []
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1:]))
    model(torch.zeros(2, 1, 4, 4))
    return seen


@pytest.mark.parametrize("name", FORWARDS)
def test_dropout_goes_before_the_layer_that_gives_the_logits(name, caplog):
    changed = ap2zoo.insert_dropout(HeadFirst(FORWARDS[name]), 0.2)
    assert changed.training and changed.body[1].num_batches_tracked == 0
    assert widths_dropped(changed) == [(8,)]
    assert isinstance(changed.head[0], nn.Dropout)
    assert not caplog.records


def test_a_layer_is_found_by_whichever_name_runs_it():
    model = HeadFirst(lambda m, x: m.whole(x))
    model.whole = nn.Sequential(model.body, model.head)
    assert widths_dropped(ap2zoo.insert_dropout(model, 0.2)) == [(8,)]


def leaving_torch(m, x):
    return m.head(m.body(x * float(x.max())))


def test_a_backbone_that_cannot_be_followed_does_not_hide_the_head():
    model = HeadFirst(lambda m, x: m.side(m.inner(x).repeat(1, 3)[:, :8]))
    model.inner = HeadFirst(leaving_torch)
    assert isinstance(ap2zoo.insert_dropout(model, 0.2).side[0], nn.Dropout)


def test_a_guess_is_announced(caplog):
    ap2zoo.insert_dropout(HeadFirst(leaving_torch), 0.2)
    assert "declared last" in caplog.text


@pytest.mark.parametrize("model", [nn.Flatten(), HeadFirst(lambda m, x: x.flatten(1))])
def test_a_model_that_runs_no_layer_is_refused(model):
    with pytest.raises(ModelError, match="no linear layer"):
        ap2zoo.insert_dropout(model, 0.2)
