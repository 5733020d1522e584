import hashlib
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import DataError
from ap2zoo.data import images, published
from ap2zoo.data.sources import open_data
from ap2zoo.data.splits import split_by_class
from tests.zoo.shapes import SIDE, bars, class_folders, idx_folder

GREY = Preprocessing(input_shape=(1, SIDE, SIDE), mean=(0,), std=(1,))


def test_idx_folder(tmp_path):
    data = open_data(idx_folder(tmp_path, 12, 6))
    for split, count in ((data.main, 12), (data.test, 6)):
        loaded, (pixels, labels) = split.load(GREY, data.classes), bars(count, seed=count)
        np.testing.assert_array_equal(loaded.values[:, 0], pixels)
        np.testing.assert_array_equal(loaded.labels, labels)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda content: content[:100], "cannot be read"),
        ("train-labels-idx1-ubyte", lambda content: content[:-1], "should hold 12 values but holds 11"),
        ("train-labels-idx1-ubyte", lambda content: b"<html>Not found</html>", "not an IDX file"),
    ],
)
def test_damaged_idx_files(tmp_path, name, damage, message):
    path = idx_folder(tmp_path, 12, 6) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        open_data(tmp_path)


def test_class_folders_as_people_keep_them(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(images, "_MAX_BYTES_IN_MEMORY", 0)
    class_folders(tmp_path, 6, ["10", "2", "cafe\u0301"])
    (tmp_path / "2" / "1.png").rename(tmp_path / "2" / "1 é.PNG")
    (tmp_path / "10" / "00.png").write_bytes(b"\x89PNG cut short")
    for stray in (".DS_Store", "2/Thumbs.db", "2/._4.png", "notes.txt"):
        (tmp_path / stray).write_bytes(b"stray")
    data = open_data(tmp_path)
    assert data.classes == ["2", "10", "caf\u00e9"]
    loaded = data.main.load(GREY, data.classes)
    assert "00.png" in caplog.text
    assert loaded.labels.tolist() == [1, 1, 0, 0, 2, 2]
    np.testing.assert_array_equal(loaded.values[:, 0], bars(6, seed=1)[0][[0, 3, 1, 4, 2, 5]])


def test_split_folders_and_a_class_called_train(tmp_path, caplog):
    for split, count in (("Training", 9), ("val", 6), ("testing", 3), ("extra", 3)):
        class_folders(tmp_path / "split" / split, count)
    data = open_data(tmp_path / "split")
    assert (len(data.main), len(data.validation), len(data.test)) == (9, 6, 3)
    assert "extra is not used" in caplog.text
    assert (data.for_calibration(), data.for_evaluation()) == (data.validation, data.test)
    for picture in list((tmp_path / "split" / "val").glob("*/*")):
        picture.rename(picture.parents[1] / picture.name)
    with pytest.raises(DataError, match="never saw in val/"):
        open_data(tmp_path / "split").for_calibration()
    vehicles = open_data(class_folders(tmp_path / "vehicles", 6, ["bus", "car", "train"]))
    assert (vehicles.classes, vehicles.test) == (["bus", "car", "train"], None)


@pytest.mark.parametrize(
    "folders", [["T-shirt_top", "Bag", "Coat"], ["T-shirt/top", "Bag", "Coat"], ["2", "0", "1"]]
)
def test_labels_find_the_models_classes(tmp_path, folders):
    data = open_data(class_folders(tmp_path, 3, folders))
    loaded = data.main.load(GREY, ["Bag", "Coat", "T-shirt/top"])
    np.testing.assert_array_equal(loaded.values[loaded.labels.argsort(), 0], bars(3, seed=1)[0][[1, 2, 0]])


def test_a_file_listed_twice_counts_once_unless_its_labels_differ(tmp_path):
    (tmp_path / "labels.csv").write_text("a.png,cat\nb.png,dog\na.png,cat\n")
    assert open_data(tmp_path / "labels.csv").main.labels == ["cat", "dog"]
    (tmp_path / "labels.csv").write_text("a.png,cat\nb.png,dog\na.png,dog\n")
    with pytest.raises(DataError, match="lines 1 and 3"):
        open_data(tmp_path / "labels.csv")


def python_2_batch(label, planes):
    """The opcodes that Python 2 writes for such a dictionary, with NumPy's names of that time."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x00\x0c\x00\x00" + planes.tobytes() + b"tb"
    )
    return b"\x80\x02}(U\x04data" + array + b"U\x06labels](K" + bytes([label]) + b"eu."


def cifar_batches(folder, version, planes):
    batches = folder / f"cifar-10-batches-{version}"
    batches.mkdir(parents=True)
    for name, label in (("data_batch_1", 3), ("data_batch_2", 9), ("test_batch", 0)):
        if version == "bin":
            (batches / f"{name}.bin").write_bytes(bytes([label]) + planes.tobytes())
        else:
            (batches / name).write_bytes(python_2_batch(label, planes))
    return batches


@pytest.mark.parametrize(("version", "name"), [("bin", "binary"), ("py", "python")])
def test_cifar_archives_packed_and_unpacked(tmp_path, version, name):
    planes = np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)
    batches = cifar_batches(tmp_path / "unpacked", version, planes)
    with tarfile.open(tmp_path / f"cifar-10-{name}.tar.gz", "w:gz") as archive:
        archive.add(batches, batches.name)
    colour = Preprocessing(input_shape=(3, 32, 32), mean=(0, 0, 0), std=(1, 1, 1))
    for source in (tmp_path, tmp_path / f"cifar-10-{name}.tar.gz", batches, batches.parent):
        data = open_data(source)
        assert (data.main.labels, data.test.labels) == (["cat", "truck"], ["airplane"])
        np.testing.assert_array_equal(data.test.load(colour, data.classes).values[0], planes)


@pytest.mark.filterwarnings("ignore")
def test_the_made_up_python_batch_is_one_that_numpy_reads():
    planes = np.arange(3072).astype(np.uint8)
    batch = pickle.loads(python_2_batch(7, planes), encoding="bytes")
    assert batch[b"labels"] == [7]
    np.testing.assert_array_equal(batch[b"data"], [planes])


def test_a_cifar_pickle_cannot_run_code_and_a_cut_one_is_named(tmp_path):
    batches = cifar_batches(tmp_path, "py", np.zeros(3072, np.uint8))
    whole = (batches / "test_batch").read_bytes()
    for content, cause in (
        (f"cos\nmkdir\n(V{tmp_path}/made\ntR.".encode(), "os.mkdir"),
        (whole[:900], "truncated"),
    ):
        (batches / "test_batch").write_bytes(content)
        with pytest.raises(DataError, match=f"test_batch.*{cause}"):
            open_data(batches)
    assert not (tmp_path / "made").exists()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Publishes a tiny data set under the name `bars`, on loopback."""
    folder = idx_folder(tmp_path / "mirror", 12, 6)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    sums = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in sorted(folder.iterdir())}
    entry = published.Published(f"http://127.0.0.1:{server.server_port}/", sums, ("a", "b", "c"))
    monkeypatch.setitem(published.PUBLISHED, "bars", entry)
    monkeypatch.setenv("AP2_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder
    server.shutdown()
    server.server_close()


def test_a_download_happens_once(mirror):
    assert open_data("bars").main.labels[:4] == ["a", "b", "c", "a"]
    for path in mirror.iterdir():
        path.unlink()
    assert len(open_data("bars").test) == 6


def test_a_bad_download_is_refused_and_not_kept(mirror, tmp_path):
    (mirror / "t10k-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(DataError, match="checksum"):
        open_data("bars")
    (mirror / "t10k-images-idx3-ubyte.gz").unlink()
    with pytest.raises(DataError, match="404"):
        open_data("bars")
    assert list((tmp_path / "cache" / "bars").iterdir()) == []


def test_a_split_keeps_the_shares_of_common_classes():
    labels = np.repeat([0, 1, 2], [100, 50, 30])
    rest, held_out = split_by_class(labels, 0.1, seed=0)
    assert sorted([*rest, *held_out]) == list(range(180))
    assert np.bincount(labels[held_out], minlength=3).tolist() == [10, 5, 3]


def test_idx_files_calibrate_only_without_their_training_pair(tmp_path):
    folder = idx_folder(tmp_path, train=9, test=6)
    with pytest.raises(DataError, match="only the t10k pair"):
        open_data(folder).for_calibration()
    for file in folder.glob("train-*"):
        file.unlink()
    assert len(open_data(folder).for_calibration()) == 6
