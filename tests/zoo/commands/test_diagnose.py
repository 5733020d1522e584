import json

import pytest
import torch
from torch import nn

from ap2zoo.evaluation.layers import diagnose
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.moments.base import Moments
from ap2zoo.tasks.classification import SOFTMAX


def dense(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def test_known_errors_are_measured():
    """One standard normal unit is copied four times, rectified, and summed as if the copies were independent."""
    model = nn.Sequential(nn.Flatten(), dense(torch.ones(4, 1)), nn.ReLU(), dense(torch.ones(2, 4)))
    torch.manual_seed(0)
    noise = Moments(torch.zeros(2, 1, 1, 1), torch.ones(2, 1, 1, 1))
    copies, rectified, summed = diagnose(trace(model, (1, 1, 1)), noise, 50_000, SOFTMAX).layers
    assert (copies.sampled_std, copies.ap2_std_factor) == pytest.approx((1, 1), abs=0.01)
    mean, std = 0.3989, 0.5838  # of a rectified standard normal
    assert (rectified.sampled_std, rectified.ap1_mean_error) == pytest.approx((std, mean / std), abs=0.01)
    assert rectified.ap2_mean_error < 0.01
    assert summed.ap2_std_factor == pytest.approx(0.5, abs=0.01)


def test_the_command_reports_every_noisy_layer_of_a_bundle(ap2, trained, bars_data):
    def found(*words):
        options = ["--model", trained, "--data", bars_data, "--images", 4, "--samples", 200]
        return json.loads(ap2("diagnose", *options, "--format", "json", *words).stdout)

    usual, printed, noisy = found(), found("--paper"), found("--input-variance", 0.01)
    assert [layer["op"] for layer in (usual["layers"][0], noisy["layers"][0])] == ["dropout", "conv2d"]
    assert usual["layers"][-1]["ap2_mean_error"] < usual["layers"][-1]["ap1_mean_error"]
    assert printed["layers"][-1]["sampled_std"] == usual["layers"][-1]["sampled_std"]
    assert printed["layers"][-1]["ap2_std_factor"] != usual["layers"][-1]["ap2_std_factor"]
    table = ap2("diagnose", "--model", trained, "--data", bars_data, "--images", 1, "--samples", 5).stdout
    assert table.splitlines()[-1].startswith("softmax")


def test_impossible_noise_is_refused(ap2, trained, bars_data):
    result = ap2("diagnose", "--model", trained, "--data", bars_data, "--input-variance", "nan")
    assert (result.exit_code, "input_variance" in result.output) == (1, True)
