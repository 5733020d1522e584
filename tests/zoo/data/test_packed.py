import json
import shutil
import tarfile
import tempfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ap2serve.errors import DataError
from ap2zoo.data import packed
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import open_data
from tests.zoo.data.test_layouts import build, held


@pytest.fixture(autouse=True)
def _unpack_here(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def photos(tmp_path):
    return build(tmp_path / "photos", {"": "pets/cat/p1/1 pets/żółw/p2/2"})


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_as_its_folder(tmp_path, photos, kind, monkeypatch):
    archive = shutil.make_archive(tmp_path / "download", kind, photos)
    data = open_data(archive, DataOptions(group_pattern=r"/p(\d)/"))
    assert (held(data.main, ["żółw", "cat"]), data.main.groups) == ({1: 1, 2: 0}, ["1", "2"])
    for limit in ("MAX_FILES", "MAX_BYTES"):
        with monkeypatch.context() as patch, pytest.raises(DataError, match="more than the limit"):
            patch.setattr(packed, limit, 1)
            open_data(archive)


@pytest.mark.parametrize("name", ["../../out.png", "a/../../../out.png", "..\\..\\out.png", "{}/out.png"])
def test_nothing_is_written_outside(tmp_path, photos, name):
    name = name.format(tmp_path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped, tarfile.open(tmp_path / "a.tar", "w") as tarred:
        zipped.writestr(name, b"")
        tarred.addfile(tarfile.TarInfo(name))
    for archive in ("a.zip", "a.tar"):
        with pytest.raises(DataError, match="lies outside"):
            open_data(tmp_path / archive)
    assert not list(tmp_path.rglob("out.png"))


def test_links_and_damage_are_named(tmp_path, photos):
    (photos / "link").symlink_to(tmp_path)
    with pytest.raises(DataError, match="a link or a device"):
        open_data(shutil.make_archive(tmp_path / "a", "tar", photos))
    for name in ("cut.zip", "cut.tar.gz", "cut.parquet"):
        (tmp_path / name).write_bytes(b"<html>Not found</html>")
        with pytest.raises(DataError, match=f"{name} cannot be unpacked"):
            open_data(tmp_path / name)


def shard(path, photos, labels, feature):
    images = [{"bytes": file.read_bytes(), "path": None} for file in sorted(photos.rglob("*.png"))]
    about = {"huggingface": json.dumps({"info": {"features": {"img": {"_type": "Image"}, "label": feature}}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": images, "label": labels, "group": ["a", "b"]}, metadata=about), path)
    return path


NAMES = {"names": ["dog", "cat"], "_type": "ClassLabel"}


def test_parquet_gives_names_splits_and_items(tmp_path, photos):
    for name, labels in (("train-0-of-2", [1, 0]), ("train-1-of-2", [0, 0]), ("test-0-of-1", [-1, -1])):
        shard(tmp_path / "hub" / "data" / f"{name}.parquet", photos, labels, NAMES)
    shard(tmp_path / "hub" / "data" / "validation-0-of-1.parquet", photos, [1, 0], NAMES)
    data = open_data(tmp_path / "hub")
    assert (data.main.labels, data.main.groups, data.test) == (["cat", *["dog"] * 3], [*"abab"], None)
    assert held(data.validation, ["cat", "dog"]) == {1: 0, 2: 1}


@pytest.mark.parametrize("feature", [[NAMES], {"feature": NAMES, "_type": "List"}])
def test_parquet_may_have_several_labels(tmp_path, photos, feature):
    file = shard(tmp_path / "pets.parquet", photos, [[1, 0], []], feature)
    assert open_data(file, multilabel=True).main.labels == [("cat", "dog"), ()]
