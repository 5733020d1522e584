"""Every command reads `--device` in the same way."""

import click
import pytest
import torch
from click.testing import CliRunner

from ap2serve.backend.devices import parse_device
from ap2serve.cli import main
from ap2serve.errors import DeviceError
from ap2zoo.commands.common import torch_device

COMMANDS = ["serve", "predict", "bench", "train", "evaluate", "diagnose"]


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(
    ("given", "meant"),
    [("CPU", ("cpu", 0)), ("Auto", ("auto", 0)), ("cuda", ("cuda", 0)), ("CUDA:12", ("cuda", 12))],
)
def test_any_letter_case_and_any_gpu_is_taken(name, given, meant):
    command = main.get_command(click.Context(main), name)
    context = command.make_context(name, ["--device", given], resilient_parsing=True)
    assert parse_device(context.params["device"]) == meant


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("given", ["gpu", "cuda:", "cuda:N", "cuda:-1", "cpu:0", "cuda:١"])
def test_a_refusal_lists_the_devices(name, given):
    result = CliRunner().invoke(main, [name, "--device", given])
    assert result.exit_code == 2
    assert "auto, cpu, cuda, or a GPU such as cuda:1" in result.stderr


def test_torch_is_given_the_gpu_that_was_named(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert [torch_device(name) for name in ("CUDA:1", "CPU", "auto")] == ["cuda", "cpu", "cuda"]
    assert chosen == [1, 0]
    with pytest.raises(DeviceError, match=r"no cuda:2.*cuda:1"):
        torch_device("cuda:2")
