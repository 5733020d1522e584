"""Runs the blocks that a page fences as `sh ci` or `python ci`. docs/architecture.md says what they can use."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from PIL import Image

from tests.docs.pages import PAGES, ROOT, name_of
from tests.serve.helpers import BUNDLE, serving

MARKED = re.compile(r"^( *)```(sh|python) ci\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# A row for each class, of the first 50 such test images of Fashion-MNIST (Zalando Research, MIT licence).
SHEET = Path(__file__).with_name("fashion-mnist.png")
SIDE = 28


def blocks_of(text):
    return [(language, textwrap.dedent(code)) for _, language, code in MARKED.findall(text)]


@pytest.fixture(scope="module")
def port():
    with serving() as server:
        yield server.port


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model_zoo").symlink_to(ROOT / "model_zoo")
    classes = json.loads((BUNDLE / "manifest.json").read_text("utf-8"))["classes"]
    with Image.open(SHEET) as sheet:
        for row, name in enumerate(classes):
            photos = tmp_path / "photos" / name.replace("/", "_")
            photos.mkdir(parents=True)
            for column in range(sheet.width // SIDE):
                left, top = column * SIDE, row * SIDE
                sheet.crop((left, top, left + SIDE, top + SIDE)).save(photos / f"{column}.png")
    return tmp_path


def run(text, folder, port):
    """One script holds all the blocks, so that the Python ones share their variables."""
    script = []
    for language, code in blocks_of(re.sub(r"(localhost|127\.0\.0\.1):8000", f"127.0.0.1:{port}", text)):
        shell = ["bash", "-euo", "pipefail", "-c", code]
        script.append(code if language == "python" else f"__import__('subprocess').check_call({shell!r})")
    (folder / "page.py").write_text("\n".join(script), "utf-8")
    (folder / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")  # or an error reply would pass
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AP2_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CURL_HOME": str(folder),
        "no_proxy": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-u", "page.py"]
    return subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, timeout=300
    ).returncode


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page.read_text("utf-8"))], ids=name_of)
def test_the_examples_run(page, folder, port):
    assert run(page.read_text("utf-8"), folder, port) == 0


@pytest.mark.parametrize(
    ("block", "passes"),
    [
        ("```sh ci\ncurl -F file=@photos/Bag/0.png localhost:8000/predict\n```", True),
        ("```sh ci\ncurl -d nothing localhost:8000/predict\necho done\n```", False),
        ("- In a list:\n  ```python ci\n  raise ValueError\n  ```", False),
    ],
)
def test_a_broken_example_is_noticed(block, passes, folder, port):
    assert (run(block, folder, port) == 0) == passes
