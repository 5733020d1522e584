"""Runs the tutorial's blocks that are fenced as `sh flowers`, with the real backbone on a few small photos."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image

from tests.docs.pages import ROOT
from tests.serve.helpers import eventually, serving

BLOCKS = re.compile(r"^```sh flowers\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SHEET = Path(__file__).with_name("flowers.jpg")
CREDITS = Path(__file__).with_name("flowers-LICENSE.txt")
SIDE = 84
# So few photos certify only a high rate. The draws are seeded and every photo is audited, so runs are alike.
SCALED_DOWN = {
    "shuf -n 60": "shuf --random-source=flowers.jpg -n 11",
    "shuf -n 100": "shuf --random-source=flowers.jpg -n 25",
    "ap2 train": f"ap2 train --size {SIDE} --effort 0.05 --threads 1",
    "--max-error 0.02": "--max-error 0.2",
    "--audit-share 0.2": "--audit-share 1",
}


def scaled_down_blocks():
    blocks = BLOCKS.findall((ROOT / "docs/tutorial.md").read_text("utf-8"))
    for printed, smaller in SCALED_DOWN.items():
        assert any(printed in block for block in blocks), printed
        blocks = [block.replace(printed, smaller) for block in blocks]
    return blocks


def unpack_flowers(folder):
    """Gives each file's class."""
    paths = [Path(path) for path in re.findall(r"^(\S+) CC-BY", CREDITS.read_text("utf-8"), re.MULTILINE)]
    with Image.open(SHEET) as sheet:
        for number, path in enumerate(paths):
            top, left = (SIDE * place for place in divmod(number, sheet.width // SIDE))
            (folder / path.parent).mkdir(parents=True, exist_ok=True)
            sheet.crop((left, top, left + SIDE, top + SIDE)).save(folder / path, quality=95)
    return {path.name: path.parent.name for path in paths}


def shell(code):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AP2_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
    }
    command = ["bash", "-euo", "pipefail", "-c", code.replace("curl ", "curl --fail --noproxy 127.0.0.1 ")]
    return subprocess.check_output(command, env=environment, text=True, stdin=subprocess.DEVNULL, timeout=600)


def test_a_folder_of_photos_leads_to_decisions_audits_and_a_second_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flowers.jpg").symlink_to(SHEET)
    truth = unpack_flowers(Path("flower_photos"))
    sort, train, serve, send, train_again = scaled_down_blocks()

    shell(sort)
    assert "bundles/flowers/1" in shell(train)
    with serving(*shlex.split(serve.removeprefix("ap2 serve"))) as server:
        shell(send.replace("localhost:8000", f"127.0.0.1:{server.port}"))
        assert '"decision":"accept"' in Path("answers.jsonl").read_text("utf-8")

        def queue():
            return server.get("/review").json()["items"]

        eventually(lambda: len(queue()) == 25)
        for image in queue():  # what the reader does on the review page
            server.client.put(
                f"/review/{image['id']}", json={"label": truth[image["name"]]}
            ).raise_for_status()
        assert queue() == []

        assert "bundles/flowers/2" in shell(train_again)
        eventually(lambda: str(server.get("/models").json()["models"][0]["version"]) == "2")
