import pytest
import torch
from click.testing import CliRunner

from ap2serve.cli import main
from tests.zoo.shapes import idx_folder

torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other


@pytest.fixture(scope="session")
def ap2():
    """Runs the command in this process, which spares importing torch again. A traceback fails the test."""
    return lambda *words: CliRunner().invoke(
        main, [*map(str, words), "--threads", "1"], catch_exceptions=False
    )


@pytest.fixture(scope="session")
def bars_data(tmp_path_factory):
    return idx_folder(tmp_path_factory.mktemp("bars"))


@pytest.fixture(scope="session")
def trained(ap2, bars_data, tmp_path_factory):
    """The folder of a model that `ap2 train` made."""
    out = tmp_path_factory.mktemp("models") / "bars"
    options = ["--epochs", 3, "--batch-size", 32, "--validation-share", 0.3, "--effort", 0.04, "--samples", 2]
    result = ap2("train", "--data", bars_data, "--out", out, *options)
    assert result.exit_code == 0, result.output
    return out


@pytest.fixture(scope="module", autouse=True)
def seeded():
    """Random weights must not depend on which files ran before."""
    torch.manual_seed(0)
