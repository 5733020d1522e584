"""A model that is named where a bundle is wanted."""

import pytest
from click.testing import CliRunner

from ap2serve.bundle.files import resolve
from ap2serve.cli import main


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("my model.onnx", "ap2 export 'my model.onnx' --classes"),
        ("saved", "ap2 export saved --calibration-data"),
        ("hf/microsoft/resnet-50", "ap2 export hf/microsoft/resnet-50 --calibration-data"),
        ("best.pt", "ap2 export --help"),
        ("notes.txt", "neither a bundle's folder"),
        (str(resolve("mnist") / "ap1.onnx"), "Name its folder"),
    ],
    ids=lambda text: text[-20:],
)
def test_serve_says_how_to_export_it(name, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved").mkdir()
    for file in ("my model.onnx", "saved/config.json", "best.pt", "notes.txt"):
        (tmp_path / file).touch()
    result = CliRunner().invoke(main, ["serve", "--models", name, "--port", "0"], catch_exceptions=False)
    assert (result.exit_code, advice in result.output) == (1, True), result.output
