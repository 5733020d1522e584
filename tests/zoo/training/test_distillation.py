"""`ap2 train --unlabelled`."""

import shutil

import numpy as np
import pytest

from ap2zoo.commands import train
from ap2zoo.training import distillation
from tests.zoo.shapes import CLASSES, class_folders
from tests.zoo.training.test_cross_fitting import default  # noqa: F401

pytestmark = pytest.mark.usefixtures("default")
STUDENT = ["--arch", "convnet", "--size", 10, "--width", 0.25, "--epochs", 1, "--batch-size", 32]


def test_the_student_learns_the_teacher_s_labels_and_neither_sees_what_certifies(ap2, tmp_path, monkeypatch):
    photos, further = class_folders(tmp_path / "photos", 120), tmp_path / "further"
    further.mkdir()
    new = class_folders(tmp_path / "new", 90, seed=2).glob("*/*")
    truth = {str(shutil.copy(file, further / file.name)): CLASSES.index(file.parent.name) for file in new}
    for file in photos.glob("*/*"):  # as when the labelled ones were picked from this folder
        shutil.copy(file, further / f"copy-{file.name}")
    seen, heads, publish = {}, distillation.trained_heads, train.publish
    monkeypatch.setattr(distillation, "trained_heads", lambda *a: seen.update(teacher=a[2]) or heads(*a))
    monkeypatch.setattr(train, "publish", lambda *a: seen.update(parts=a[2]) or publish(*a))
    epochs = train.loop.train
    monkeypatch.setattr(
        train.loop, "train", lambda *a, **k: seen.update(student=a[0].training) or epochs(*a, **k)
    )
    options = [*STUDENT, "--effort", 0.001, "--no-input-noise", "--out", tmp_path / "model"]
    result = ap2("train", "--data", photos, "--unlabelled", further, *options)
    assert result.exit_code == 0, result.output
    certifying = {picture.tobytes() for picture in seen["parts"].held_out.values}
    assert len(certifying) >= 55
    for learner in ("teacher", "student"):
        assert not certifying & {picture.tobytes() for picture in seen[learner].values}
    taught = [
        (row, truth[file])
        for row, file in zip(seen["student"].labels, seen["student"].files, strict=True)
        if file in truth
    ]
    assert len(taught) >= 85
    assert np.mean([row.argmax() == label for row, label in taught]) > 0.5
    assert 1 / 3 < np.mean([row.max() for row, _ in taught]) < 0.99


def test_declared_items_must_be_declared_for_both(ap2, tmp_path):
    files = sorted(class_folders(tmp_path / "photos", 120).glob("*/*"))
    rows = [f"{file},{file.parent.name},{file.stem}" for file in files]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    options = ["--unlabelled", tmp_path / "photos" / CLASSES[0], "--out", tmp_path / "model", *STUDENT]
    result = ap2("train", "--data", tmp_path / "labels.csv", *options)
    assert (result.exit_code, "could both train and certify" in result.stderr) == (1, True), result.output
