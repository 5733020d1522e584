import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ap2serve.bundle.files import find_bundles, resolve
from ap2serve.bundle.staging import replace_own
from ap2serve.errors import BundleError, DataError
from ap2serve.tasks import open_bundle
from ap2zoo.publish.writing import write_bundle
from tests.serve.decisive import CLASSES, RULE, decisive_bundle
from tests.serve.helpers import BUNDLE, copy_bundle

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("out", [".", "birds/2", "digits"])
def test_only_a_models_folder_gets_a_version(tmp_path, out):
    copy_bundle(tmp_path / "birds/1")
    (tmp_path / "digits/7").mkdir(parents=True)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(BundleError, match="model's folder"):
        write_bundle(open_bundle(BUNDLE), tmp_path / out)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("fits", "fields", "lost"),
    [
        ({"decisions": {}, "conformal_scores": {}, "conformal_classes": {}}, {}, "coverage=0.95.*decisions"),
        ({"decisions": {"ap2": RULE | {"max_errors": [0.03, 0.05, 0.2]}}}, {}, "=0.01, max_error=0.02\\."),
        ({}, {"classes": ["Hat", *CLASSES[1:]]}, CLASSES[0]),
    ],
)
def test_a_version_that_can_do_less_is_kept_but_not_served(tmp_path, fits, fields, lost):
    model = decisive_bundle(tmp_path / "shop/1").parent
    new = open_bundle(decisive_bundle(tmp_path / "new", **fits))
    new = replace(new, manifest=new.manifest.model_copy(update=fields))
    for number in (2, 3):
        with pytest.raises(BundleError, match=f"{lost}.*related photos.*mv .*withheld-{number} .*shop/2"):
            write_bundle(new, model)
    assert find_bundles(model) == [model / "1"]
    (model / "withheld-3").rename(model / "2")
    assert open_bundle(resolve(model)).manifest.version == 2
    assert write_bundle(new, model) == model / "3"


def test_a_version_with_too_few_of_a_class_for_its_max_miss_is_not_served(tmp_path):
    def bundle(name, shirts):
        labels = [CLASSES.index("Shirt")] * shirts + [CLASSES.index("Bag")] * 60
        fits = {"conformal_scores": [0.0] * len(labels), "conformal_classes": labels}
        return decisive_bundle(tmp_path / name, **{k: {"ap1": v, "ap2": v} for k, v in fits.items()})

    model = bundle("shop/1", 40).parent
    with pytest.raises(BundleError, match=r"offers: max_miss=Shirt:0\.1\."):
        write_bundle(open_bundle(bundle("fewer", 28)), model)
    assert write_bundle(open_bundle(bundle("enough", 29)), model).name.isdigit()


def test_a_version_with_no_estimate_of_accuracy_is_served(tmp_path):
    old = decisive_bundle(tmp_path / "shop/1")
    assert open_bundle(old).manifest.calibration.accuracy_estimate
    new = open_bundle(decisive_bundle(tmp_path / "new", accuracy_estimate=None))
    assert write_bundle(new, old.parent).name == "2"


def test_only_a_file_that_we_wrote_is_replaced(tmp_path):
    report, notes = tmp_path / "report.html", tmp_path / ".writing-notes"
    notes.mkdir()
    for content in (b"first", b"second"):
        replace_own(report, content)
    edited, copy = report, shutil.copy(report, tmp_path / "copy.html")
    assert report.read_bytes() == b"second"
    report.write_bytes(b"second, with a remark")
    for path in (edited, copy):
        with pytest.raises(DataError, match="has been edited"):
            replace_own(path, b"third")
        assert path.read_bytes().startswith(b"second")
    assert notes.exists()


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_commands_keep_a_users_file(ap2, tmp_path, command):
    model, rows, mine = FIXTURES / "regression-v1", tmp_path / "rows.csv", tmp_path / "mine.csv"
    manifest = open_bundle(model).manifest
    names = [column.name for column in (*manifest.inputs, *manifest.targets)]
    rows.write_text("\n".join([",".join(names), *(",".join([str(k * k)] * len(names)) for k in range(30))]))
    words = (command, *["--data"] * (command == "evaluate"), rows, "--model", model, "--out", mine)
    assert [ap2(*words).exit_code for _ in range(2)] == [0, 0]
    mine.write_text("mine")
    assert ("has been edited" in ap2(*words).stderr, mine.read_text()) == (True, "mine")
