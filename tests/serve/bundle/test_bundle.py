import json
import shutil

import pytest

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import find_bundles, resolve
from ap2serve.errors import BundleError
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle

BUILT_IN = resolve("fashion-mnist")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(BUILT_IN, tmp_path / "mine" / "1")


def edit_manifest(folder, change):
    fields = json.loads((folder / "manifest.json").read_text())
    change(fields)
    (folder / "manifest.json").write_text(json.dumps(fields))


def setting(part, **changes):
    return lambda folder: edit_manifest(folder, lambda fields: fields[part].update(changes))


def test_the_built_in_bundle_is_small_and_holds_no_pickle():
    files = list(BUILT_IN.iterdir())
    assert sum(path.stat().st_size for path in files) <= 2_000_000
    assert {path.suffix for path in files} == {".json", ".npz", ".onnx", ".png", ".safetensors"}


def test_versions_sort_as_numbers_and_take_their_folders_name(copy, tmp_path):
    for name in ("10", "9", ".writing-1"):
        shutil.copytree(copy, copy.parent / name)
    for folder in (tmp_path, copy.parent):
        assert [path.name for path in find_bundles(folder)] == ["1", "9", "10"]
        assert open_bundle(resolve(folder)).manifest.version == 10
    assert resolve(copy) == resolve(copy.parent, 1) == copy
    with pytest.raises(BundleError, match="no version 2, only 1, 9, 10"):
        resolve(copy.parent, 2)
    shutil.copytree(copy, tmp_path / "other" / "1")
    with pytest.raises(BundleError, match="several models"):
        resolve(tmp_path)


def test_a_half_copied_version_is_not_passed_over(copy):
    (copy.parent / "latest").symlink_to(copy)
    assert resolve(copy.parent) == copy
    (copy.parent / "2").mkdir()
    with pytest.raises(BundleError, match=r"2/manifest\.json cannot be read"):
        open_bundle(resolve(copy.parent))


def test_a_manifest_saved_by_a_windows_editor_opens(copy):
    text, manifest = (copy / "manifest.json").read_text(), open_bundle(copy).manifest
    (copy / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert open_bundle(copy).manifest == manifest


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: (folder / "weights.safetensors").write_bytes(b"half"),
            "weights.safetensors does not match",
        ),
        (lambda folder: (folder / "mc.onnx").unlink(), "mc.onnx cannot be read"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "not JSON"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "no format_version"),
        (lambda folder: edit_manifest(folder, lambda m: m.update(format_version=99)), "Upgrade"),
        (lambda folder: edit_manifest(folder, lambda m: m.update(classes="shoe")), "invalid at classes"),
        (lambda folder: edit_manifest(folder, lambda m: m["classes"].pop()), "needs a class's index"),
        (
            lambda folder: edit_manifest(
                folder, lambda m: m.update(classes=m["classes"][1:], calibration={})
            ),
            "10 outputs, unlike its manifest",
        ),
        (
            lambda folder: edit_manifest(folder, lambda m: m["checksums"].update({"../x": ""})),
            "invalid at checksums",
        ),
        (lambda folder: edit_manifest(folder, lambda m: m["checksums"].pop("ap1.onnx")), "lists no ap1.onnx"),
        (lambda folder: edit_manifest(folder, lambda m: m["preprocessing"].update(std=[1])), "stored check"),
        (setting("preprocessing", input_shape=[1, 32, 32]), r"shape \(1, 28, 28\), but its manifest"),
        (setting("calibration", temperatures={"AP2": 2.0}), "AP2.*keys are ap1, ap2 and mc"),
        (setting("calibration", temperatures={"ap1": 1.4}), "of ap2 were fitted at a temperature"),
        (setting("calibration", conformal_scores={"Ap2": [0.1]}), "keys are"),
        (setting("calibration", conformal_scores={"ap2": [0.9, 0.1]}), "ascending"),
        (setting("calibration", conformal_scores={"ap2": [10, 90]}), "from 0 to 1"),
        (setting("calibration", from_the_future=1), "field 'calibration.from_the_future'.*Upgrade"),
        (setting("preprocessing", interpolation="area"), "'area'.*Upgrade"),
        (setting("calibration", novelty_quantiles=[2, 1]), "ascending"),
        (lambda folder: edit_manifest(folder, lambda m: m["checksums"].pop("mc-noise.onnx")), "no mc-noise"),
    ],
)
def test_a_bad_bundle_is_refused_with_its_cause(copy, damage, message):
    damage(copy)
    with pytest.raises(BundleError, match=message):
        Runtime(open_bundle(copy), choose_device("cpu", 1))
