"""A limit on the size of files stands in for a full disk."""

import resource
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from ap2serve.bundle.staging import staging
from ap2serve.cli import main
from ap2serve.errors import DataError
from ap2zoo.data.images import disk_array
from tests.serve.helpers import SAMPLE_FILES
from tests.zoo.shapes import idx_folder


@contextmanager
def files_up_to(size):
    """Python ignores SIGXFSZ, so a larger write raises OSError."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a .pyc that was cut short
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_predict_says_that_its_output_is_incomplete(tmp_path, monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # its data file could not be written either
    with (tmp_path / "out").open("w") as out, files_up_to(100):
        command = [
            sys.executable,
            "-B",
            "-m",
            "ap2serve",
            "predict",
            "--threads",
            "1",
            "--format",
            "json",
            SAMPLE_FILES[0],
        ]
        result = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True, timeout=120)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: The output is incomplete")
    assert "Traceback" not in result.stderr


def test_train_names_the_checkpoint_and_leaves_no_part_of_it(tmp_path):
    data, out = idx_folder(tmp_path / "data", 120, 30), tmp_path / "out"
    with files_up_to(20_000):
        result = CliRunner().invoke(
            main, ["train", f"--data={data}", f"--out={out}", "--epochs=1", "--threads=1"]
        )
    assert (result.exit_code, "The checkpoint" in result.output) == (1, True), result.output
    assert not [path for path in out.rglob("*") if path.is_file()]


def test_room_for_images_is_claimed_before_they_are_written():
    with files_up_to(20_000), pytest.raises(DataError, match="TMPDIR"):
        disk_array((1000, 1000), np.uint8)


def test_the_next_writer_removes_what_a_killed_one_left_but_not_what_a_live_one_holds(tmp_path):
    script = (
        "import sys, pathlib; from ap2serve.bundle.staging import staging\n"
        "with staging(pathlib.Path(sys.argv[1])) as own: (own / 'half').touch(); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        with staging(tmp_path):
            assert list(tmp_path.rglob("half"))
        other.kill()
    with staging(tmp_path):
        assert not list(tmp_path.rglob("half"))
    assert not list(tmp_path.iterdir())
