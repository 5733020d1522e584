"""A review store as a data set, alone and joined."""

import json
import socket
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import Ap2Error
from ap2serve.promises.scores import Scores
from ap2serve.review.store import Store
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.parts import calibration_parts, divide, with_strays
from ap2zoo.data.images import Images
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.advice import surest_mistakes
from ap2zoo.training.preparation import loaded
from tests.serve.helpers import encoded
from tests.serve.review.stores import NO_LIMITS, entry, filled_store
from tests.zoo.shapes import SIDE, bars, class_folders

CLASSES = ["class 0", "class 1", "class 2"]
GREY = Preprocessing(input_shape=(1, SIDE, SIDE), mean=(0,), std=(1,))


def rows(count, seed, fair):
    return [
        (encoded(Image.fromarray(one)), f"class {k}", fair) for one, k in zip(*bars(count, seed), strict=True)
    ]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return str(
        filled_store(tmp_path_factory.mktemp("store") / "review.db", rows(12, 5, False) + rows(45, 6, True))
    )


def test_doubtful_images_join_the_first_photos_but_never_certify(store, tmp_path):
    first = class_folders(tmp_path, 9, [name.upper() for name in CLASSES])
    data = open_data([str(first), store])
    assert (data.classes, len(data.main), sum(data.main.picked)) == (CLASSES, 66, 12)
    parts = calibration_parts(data, GREY, CLASSES, 0)
    used = {one.tobytes() for part in parts[:2] for one in part.values}
    assert used == {one.tobytes() for count, seed in [(9, 1), (45, 6)] for one in bars(count, seed)[0]}


def test_a_validation_split_gets_the_fair_images_and_a_test_split_stays_apart(store, tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        class_folders(tmp_path / split, 3 + 3 * seed, CLASSES, seed)
    data = open_data([store, str(tmp_path)])
    assert [len(part) for part in (data.main, data.validation, data.test)] == [3 + 12, 6 + 45, 9]
    assert not any(data.validation.picked)


def test_after_a_broken_promise_only_later_images_certify(tmp_path):
    path, first = str(tmp_path / "review.db"), str(class_folders(tmp_path / "first", 6))
    with Store(path, create=True) as store:
        failures = [entry(number) for number in range(12)]
        store.add(failures, *NO_LIMITS)
        tripped = next(k for k, one in enumerate(failures, 1) if store.label(one.id, "dog") or store.stops())
        store.label(failures[-1].id, "dog")
        assert open_data([first, path]).main.picked == [True] * (6 + tripped) + [False]
        store.lift("m", 1)
        assert not any(open_data([first, path]).main.picked)


def test_images_that_come_again_after_a_stop_certify_whether_or_not_they_were_doubtful(tmp_path):
    with Store(path := str(tmp_path / "review.db"), create=True) as store:
        before = [entry("doubtful", audit=False, fair=False), *map(entry, range(12))]
        store.add(before, *NO_LIMITS)
        for one in before:
            store.label(one.id, "dog")
        store.add(again := [entry(name, audit=False) for name in ("doubtful", "easy")], *NO_LIMITS)
        store.label(again[1].id, "cat")
    main = open_data(path).main
    assert {one.id for one in again} <= {
        file.name for file, p in zip(main.sources, main.picked, strict=True) if not p
    }


@pytest.mark.parametrize("declared", [False, True])
def test_an_audit_with_a_doubtful_relative_stays_in_the_validation_split(tmp_path, declared):
    for seed, split in enumerate(("train", "val")):
        class_folders(tmp_path / "first" / split, 6, CLASSES, seed)
    (audit, label, _), (other, *_) = rows(2, 7, True)
    filled_store(path := tmp_path / "review.db", [(audit, label, True)])
    relative = other if declared else audit + b"\0"
    filled_store(path, [(relative, label, False)])
    data = open_data([str(tmp_path / "first"), str(path)])
    if declared:
        main, validation = (replace(part, groups=[None] * 6 + ["1"]) for part in (data.main, data.validation))
        data = replace(data, main=main, validation=validation)
    assert [len(part) for part in loaded(data, GREY)] == [6, 6 + 1]


def test_stored_names_give_the_items(tmp_path):
    path = filled_store(tmp_path / "review.db", rows(2, 0, True), name="ward/patient7-a.png")
    assert open_data(path, DataOptions(group_pattern=r"patient(\d+)")).main.groups == ["7", "7"]


def test_where_one_source_declares_its_items_all_must(tmp_path):
    store = str(filled_store(tmp_path / "review.db", rows(2, 0, True), name="patient7-a.png"))
    listed, plain = (class_folders(tmp_path / name, 3, CLASSES) for name in ("listed", "plain"))
    lines = [f"{file.relative_to(listed)},{file.parent.name},7" for file in listed.rglob("*.png")]
    (listed / "labels.csv").write_text("\n".join(["path,label,group", *lines]))
    for other in (store, plain):
        with pytest.raises(Ap2Error, match="could both train and certify"):
            open_data([str(listed), str(other)])
    with pytest.raises(Ap2Error, match="matches no path, such as patient7"):
        open_data(store, DataOptions(group_pattern="(nothing)"))
    both = DataOptions(group_column="group", group_pattern=r"patient(\d+)")
    assert open_data([str(listed), store], both).main.groups == ["7"] * 5


def test_what_cannot_be_used_is_refused_with_the_way_out(store, tmp_path):
    mixed = filled_store(
        filled_store(tmp_path / "two.db", rows(3, 0, False)), rows(2, 1, True), model="other"
    )
    assert len(open_data(mixed, DataOptions(store_model="other")).main) == 2
    doubtful = open_data(mixed, DataOptions(store_model="m"))
    Image.fromarray(np.zeros((9, 9), np.uint8)).save(tmp_path / "unlabelled.png")
    for words, attempt in {
        "--store-model": lambda: open_data(mixed),
        "--audit-share": lambda: calibration_parts(doubtful, GREY, CLASSES, 0),
        "no labels yet": lambda: open_data(filled_store(tmp_path / "empty.db", [])),
        "multi-label": lambda: open_data(store, multilabel=True),
        "another has none": lambda: open_data([store, str(tmp_path)]),
    }.items():
        with pytest.raises(Ap2Error, match=words):
            attempt()


def test_images_of_no_class_that_would_be_accepted_count_as_errors(ap2, trained, tmp_path):
    """The strays look like the classes, so the model is sure of them."""
    labelled = [(data, label.removeprefix("class "), fair) for data, label, fair in rows(150, 7, True)]
    path, lowest = str(filled_store(tmp_path / "review.db", labelled)), []
    for count in (0, 40):
        with Store(path) as store:
            store.add(
                strays := [entry(data, audit=True, fair=True) for data, *_ in rows(count, 8, True)],
                *NO_LIMITS,
            )
            for stray in strays:
                store.label(stray.id, None)
            store.lift("m", 1)
        out = tmp_path / f"with-{count}"
        result = ap2(
            "calibrate", "--model", trained, "--data", path, "--out", out, "--keep-match", "--effort", 0.01
        )
        assert result.exit_code == 0, result.output
        lowest.append(open_bundle(out / "1").manifest.calibration.decisions["ap2"].lowest_max_error)
    assert lowest[0] < 0.1 and lowest[1] > 0.15
    quick = "--methods", "ap2", "--reference-images", 0, "--corrupted-images", 0
    result = ap2("evaluate", "--model", tmp_path / "with-0", "--data", path, "--format", "json", *quick)
    assert json.loads(result.stdout)["advice"]["acceptance"][-1]["errors"]["value"] > 0.15


def test_a_report_names_a_stored_image_by_its_route(store):
    data = open_data(store).main.load(GREY, CLASSES)
    wrong = np.eye(len(CLASSES))[(data.labels + 1) % len(CLASSES)]
    first, *_ = surest_mistakes(data, Scores(wrong, wrong, wrong[:, 0]), CLASSES)
    with Store(store) as opened:
        assert first["file"] in {f"review/{row.id}" for row in opened.labelled()}


def test_fewer_images_of_no_class_certify_where_fewer_of_the_others_do(store, tmp_path):
    data = open_data(store)
    strays = Images(sorted(class_folders(tmp_path, 20, seed=9).glob("*/*")), None)
    parts = divide(data.main.load(GREY, CLASSES))
    assert (len(parts.held_out), len(with_strays(parts, replace(data, strays=strays), GREY).strays)) == (
        18,
        8,
    )


def test_evaluate_measures_on_the_fair_images_and_its_report_has_no_password(
    ap2, trained, store, monkeypatch
):
    monkeypatch.setattr("ap2serve.review.store.Store", lambda _: Store(store))
    url, quick = "postgresql://me:hunter2@127.0.0.1/ap2", ("--reference-images", 0, "--corrupted-images", 0)
    result = ap2(
        "evaluate", "--model", trained, "--data", url, "--methods", "ap2", "--format", "json", *quick
    )
    report = json.loads(result.stdout)
    assert (report["images"], report["data"]) == (45, "postgresql://127.0.0.1/ap2")
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    "form", ["postgresql://me:hunter2@{}/a", "mysql://me:hunter2@{}/a", "postgres://me:hun/ter2@{}"]
)
def test_no_error_repeats_a_password(ap2, tmp_path, form):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = form.format(f"127.0.0.1:{closed.getsockname()[1]}")
        for more in ([], ["--target", "price"], ["--task", "multilabel"]):
            result = ap2("train", "--data", url, "--out", tmp_path / "model", *more)
            assert result.exit_code == 1 and "ter2" not in result.output
