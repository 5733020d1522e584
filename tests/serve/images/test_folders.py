import os

import pytest

from ap2serve.errors import DataError
from ap2serve.images.folders import image_files
from tests.serve.helpers import SAMPLES


def test_pictures_are_found_among_stray_files(tmp_path):
    pictures = ["A.JPG", "no-extension", "sub/deep/é 猫.png", "wrong.txt"]
    hidden = ["._A.JPG", ".cache/a.png", "__MACOSX/a.png"]
    contents = dict.fromkeys(pictures + hidden, SAMPLES[0]) | {"z-damaged.png": b"?"}
    contents |= {
        ".DS_Store": b"\0\0\0\1Bud1",
        "Thumbs.db": b"\xd0\xcf\x11\xe0",
        "cars.txt": b"BMW, Fiat, Seat, Kia",
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe.png")
    assert image_files(tmp_path) == [tmp_path / name for name in [*pictures, "z-damaged.png"]]


def test_links_are_followed_but_not_in_circles(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.png").write_bytes(SAMPLES[0])
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert image_files(tmp_path / "data") == [tmp_path / "data/linked/a.png"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(DataError, match="nowhere"):
        image_files(tmp_path / "nowhere")
