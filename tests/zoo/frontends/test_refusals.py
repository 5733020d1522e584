"""What cannot be exported faithfully is refused by name, and nothing is written."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2serve.errors import OptionError
from ap2zoo.errors import ModelError
from tests.zoo.models import Around, dropped, export


def test_all_layers_without_a_rule_are_listed_with_their_places(tmp_path):
    block = nn.Sequential(nn.Mish(), nn.Dropout(), nn.Softsign(), nn.Sequential(nn.Mish()))
    with pytest.raises(ModelError) as refusal:
        export(Around(lambda m, x: m.block(x).cumsum(1), block=block), tmp_path)
    lines = str(refusal.value).splitlines()
    assert [line.split()[0] for line in lines[1:-1]] == ["block.2", "block.3.0", "the"]
    assert lines[2] == "  block.3.0 (Mish): mish"
    assert re.fullmatch(r"  the model \(Around, \w+\.py:\d+\): cumsum", lines[3])
    assert "ap2zoo.rule" in lines[-1]


def through_a_view(m, x):
    x = dropped(m, x)
    x[:, :2].mul_(2)
    return x


def dropout_through_a_view(m, x):
    F.dropout(x.flatten(1), 0.5, m.training, inplace=True)
    return dropped(m, x)


REFUSED = {
    "mean, its result is not": lambda m, x: dropped(m, x) - dropped(m, x).mean(0),
    "view, its result is not": lambda m, x: dropped(m, x).view(-1, 16).relu().view(x.shape),
    "to, its result is not": lambda m, x: dropped(m, x).half().float(),
    "other depends on the batch": lambda m, x: dropped(m, x) / x.shape[0],
    "other depends on the image": lambda m, x: dropped(m, x) / x.abs().add(1),
    "softmax, across the batch": lambda m, x: dropped(m, x).softmax(0),
    "indices of a maximum": lambda m, x: dropped(m, x).max(1).indices.float(),
    "mul, in place": through_a_view,
    "dropout, in place": dropout_through_a_view,
    "must not branch": lambda m, x: dropped(m, x) if x.sum() > 0 else x,
    "disagrees with the model in evaluation mode": lambda m, x: dropped(m, x) * (1.01 if m.training else 1),
    "no dropout(.|\n)*--noise head": lambda m, x: F.dropout(x, 0.5, training=False),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause(message, tmp_path):
    with pytest.raises(ModelError, match=message):
        export(Around(REFUSED[message]), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_difference_is_seen_through_a_saturated_softmax(tmp_path):
    model = Around(lambda m, x: dropped(m, x) * (2 if m.training else 1))
    model.classifier.bias.data = torch.tensor([30.0, 0, 0])
    with pytest.raises(ModelError, match="disagrees"):
        export(model, tmp_path)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"weight": torch.zeros(1)}, "ordinary nn.Module"),
        (nn.Sequential(nn.Dropout(), nn.Conv2d(1, 3, 10)), r"\(3, 1, 1\) for an image"),
        (nn.Sequential(nn.Dropout(), nn.Conv2d(3, 3, 10)), r"images shaped \(1, 10, 10\).*3 channels"),
        (nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(100, 4)), "4 logits, but 3 classes"),
    ],
)
def test_a_model_that_is_no_classifier_of_these_images_is_refused(model, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        export(model, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": (10, 10, 1)}, "channels, height, width"),
        ({"mean": [0.5, 0.5]}, "one value for each"),
        ({"mean": 127.5, "std": 127.5}, "Divide both by 255"),
        ({"std": 0}, "std: "),
        ({"resize": 8}, "smaller than"),
        ({"resize": 16, "crop": 12}, "must be 10×10"),
        ({"interpolation": "cubic"}, "bicubic"),
        ({"classes": "abc"}, "list of at least two"),
        ({"classes": ["a", "b", "a"]}, "called 'a'"),
        ({"effort": 0}, "positive"),
    ],
)
def test_a_bad_option_is_named(options, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        export(Around(dropped), tmp_path, **options)
