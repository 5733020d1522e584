import pytest
from click.testing import CliRunner
from PIL import Image

from ap2serve.cli import main
from tests.serve.helpers import SAMPLES


@pytest.fixture
def ap2(tmp_path, monkeypatch):
    """Runs a command in a folder that holds photos/0.png to photos/9.png."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # commands set it
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # its thread would outlive the test
    (tmp_path / "photos").mkdir()
    for index, content in enumerate(SAMPLES):
        (tmp_path / f"photos/{index}.png").write_bytes(content)
    return lambda *arguments, **settings: CliRunner().invoke(
        main, list(map(str, arguments)), catch_exceptions=False, **settings
    )
