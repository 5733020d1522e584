"""Checkpoints as training scripts save them."""

import argparse
import collections
import datetime
import os
import pathlib
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from ap2zoo.errors import ModelError
from ap2zoo.frontends.weights import load_weights


def net():
    return nn.Sequential(
        collections.OrderedDict(features=nn.Linear(3, 4), norm=nn.BatchNorm1d(4), fc=nn.Linear(4, 2))
    )


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


class Settings(dict):
    """As Lightning's hyperparameters and EasyDict are."""


SCORES = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "history": np.arange(3)}
OTHERS = {
    "hyper_parameters": Settings(root=pathlib.Path("/data"), when=datetime.date(2020, 1, 1)),
    "losses": collections.defaultdict(list, train=[np.float32(1)]),
    "random": np.random.default_rng(0),
    "loss": nn.CrossEntropyLoss(torch.ones(2)),
}
LAYOUTS = {
    "plain": lambda state: state,
    "checkpoint": lambda state: {"epoch": 3, "model_state_dict": state, "optimizer": {"state": {0: state}}},
    "a name of its own": lambda state: {"run": {"weights": state}},
    "stacked prefixes": lambda state: {"state_dict": under("model._orig_mod.module.backbone.", state)},
    "a wrapped part": lambda state: {
        key.replace("features.", "features.module."): v for key, v in state.items()
    },
    "the loss beside": lambda state: {
        "state_dict": {"criterion.weight": torch.ones(2)} | under("net.", state)
    },
    "the loss inside": lambda state: state | {"loss_fn.pos_weight": torch.ones(2)},
    "an average beside": lambda state: {"ema": net().state_dict(), "model": state},
    "an average inside": lambda state: under("model.", state) | under("model_ema.", net().state_dict()),
    "a teacher and tensors": lambda state: {"model": state, "teacher": state, "rng": torch.get_rng_state()},
    "AveragedModel": lambda state: {"n_averaged": torch.tensor(4)} | under("module.", state),
    "settings and scores": lambda state: {"state_dict": state, **SCORES},
    "any other objects": lambda state: {"state_dict": state, **OTHERS},
}


def assert_loads(file, saved, model=None):
    model = model or net()
    load_weights(model, file)
    assert all(map(torch.equal, model.state_dict().values(), saved.values()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found(layout, tmp_path):
    state = net().state_dict()
    torch.save(LAYOUTS[layout](state), tmp_path / "best.pt")
    assert_loads(tmp_path / "best.pt", state)


def test_safetensors_and_torch_s_old_format_load_too(tmp_path):
    state = net().state_dict()
    save_file(under("module.", state), tmp_path / "best.safetensors")
    torch.save({"model": state, **SCORES}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert_loads(tmp_path / "best.safetensors", state)
    assert_loads(tmp_path / "old.pth", state)


@pytest.mark.parametrize("name", ["inner", "module"])
def test_a_wrapper_takes_the_weights_of_what_it_wraps(name, tmp_path):
    state = net().state_dict()
    torch.save(state, tmp_path / "best.pt")
    assert_loads(tmp_path / "best.pt", state, nn.ModuleDict({name: net()}))


@pytest.mark.parametrize(
    ("layout", "unused"),
    [
        (lambda state: under("backbone.", state) | {"head.weight": torch.ones(2)}, "head.weight"),
        (lambda state: under("net.", state) | {"temperature": torch.ones(1)}, "temperature"),
        (lambda state: {"model": state, "head": {"weight": torch.ones(2)}}, "head.weight"),
        (lambda state: under("model.", state) | under("second.", state), "second.features.weight"),
        (lambda state: state | {"blossoms.weight": torch.ones(2)}, "blossoms.weight"),
    ],
)
def test_no_weight_may_go_unused(layout, unused, tmp_path):
    torch.save(layout(net().state_dict()), tmp_path / "best.pt")
    with pytest.raises(ModelError, match=f"'{unused}'"):
        load_weights(net(), tmp_path / "best.pt")


class Calls:
    def __init__(self, function, argument):
        self.call = function, (argument,)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": Calls(os.mkdir, "unpickled")}, "pickled objects"),
        ({"weight": Calls(subprocess.call, ["mkdir", "unpickled"])}, "no state dict"),
        ({"weight": Calls(eval, "open('unpickled', 'w')")}, "no state dict"),
        (nn.Linear(3, 2), "state_dict"),
        ({"weight": torch.zeros(2, 3), "gain": torch.ones(1)}, "lacks 'bias'. The model has no 'gain'"),
        (nn.Linear(3, 5).state_dict(), "size mismatch for weight"),
        (torch.zeros(3), "no state dict"),
        ({name: nn.Linear(3, 2).state_dict() for name in ("student", "teacher")}, "'student', 'teacher'"),
    ],
)
def test_other_files_are_refused_and_never_run(content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(content, "weights.pt")
    with pytest.raises(ModelError, match=message):
        load_weights(nn.Linear(3, 2), tmp_path / "weights.pt")
    assert not (tmp_path / "unpickled").exists()


def test_a_file_cut_short_is_refused(tmp_path):
    torch.save(net().state_dict(), tmp_path / "best.pt")
    os.truncate(tmp_path / "best.pt", 900)
    with pytest.raises(ModelError, match=r"best\.pt cannot be read"):
        load_weights(net(), tmp_path / "best.pt")
