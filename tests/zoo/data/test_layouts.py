import json
import logging

import numpy as np
import pytest
from PIL import Image

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import DataError
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import open_data
from ap2zoo.data.splits import split_by_class, split_mentioned

# An image's name is its number, which is also its level. 1 and 3 are cats, 2 and 4 dogs.
LAYOUTS = {
    "hugging face": {
        "train/metadata.csv": "file_name,label\n1.png,cat\n2.png,dog",
        "test/metadata.jsonl": '{"file_name": "3.png", "label": "cat"}\n{"file_name": "4.png", "label": "dog"}',
        "": "train/1 train/2 test/3 test/4",
    },
    "hugging face, under data": {
        "data/metadata.csv": "file_name,label\ntrain/1.png,cat\ntrain/2.png,dog\ntest/3.png,cat\ntest/4.png,dog",
        "README.md": "Pets",
        "": "data/train/1 data/train/2 data/test/3 data/test/4",
    },
    "roboflow": {
        "train/_classes.csv": "filename, cat, dog\n1.png, 1, 0\n2.png, 0, 1",
        "test/_classes.csv": "filename, cat, dog\n3.png, 1, 0\n4.png, 0, 1",
        "README.roboflow.txt": "Pets",
        "": "train/1 train/2 test/3 test/4",
    },
    "doubled folders": {
        "": "seg_train/seg_train/cat/1 seg_train/seg_train/dog/2 seg_test/seg_test/cat/3 seg_test/seg_test/dog/4 "
        "seg_pred/seg_pred/5"
    },
    "wrapped": {"": "pets/TrainSet/cat/1 pets/TrainSet/dog/2 pets/Test set/cat/3 pets/Test set/dog/4"},
    "coco": {
        f"annotations/instances_{split}2017.json": json.dumps(
            {
                "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
                "images": [{"id": i, "file_name": f"{first + i}.png"} for i in (0, 1)],
                "annotations": [{"image_id": i, "category_id": i + 1} for i in (0, 1)],
            }
        )
        for split, first in (("train", 1), ("test", 3))
    }
    | {"": "train2017/1 train2017/2 test2017/3 test2017/4"},
    "spelt otherwise in the test split": {"": "train/cat/1 train/dog/2 test/Cat/3 test/DOG/4"},
    "batches within splits": {
        "labels.csv": "id,label\n1,cat\n2,dog\n3,cat\n4,dog",
        "": "train/batch_1/1 train/batch_2/2 test/batch_1/3 test/batch_2/4",
    },
    "kaggle": {
        "train.csv": "id,breed\n1,cat\n2,dog",
        "test.csv": "id,breed\n3,cat\n4,dog",
        "sample_submission.csv": "id,breed\n3,dog\n4,dog",
        "": "train_images/1 train_images/2 test_images/3 test_images/4 test_images/1",
    },
    "a column of splits": {
        "labels.csv": "path,kind,split\n1.png,cat,train\n2.png,dog,train\n3.png,cat,test\n4.png,dog,test",
        "": "images/1 images/2 images/3 images/4",
    },
    "labels beside the images": {
        "test/val_annotations.txt": "3.png\tcat\t0\t0\t9\t9\n4.png\tdog\t0\t0\t9\t9",
        "train/cat/cat_boxes.txt": "1.png\t0\t0\t9\t9",
        "": "train/cat/images/1 train/dog/images/2 test/images/3 test/images/4 train_masks/cat/1",
    },
    "lists that number the class folders": {
        "train_list.txt": "cat/1.png 0\ndog/2.png 1",
        "test_list.txt": "cat/3.png 0\ndog/4.png 1",
        "labels.txt": "cat\ndog",
        "": "cat/1 dog/2 cat/3 dog/4",
    },
}
GREY = Preprocessing(input_shape=(1, 1, 1), mean=(0,), std=(1,))


def build(folder, layout):
    images = {folder / f"{name.replace('~', ' ')}.png" for name in layout[""].replace(" set", "~set").split()}
    for path in images | {folder / name for name in layout if name}:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path in images:
            Image.new("L", (2, 2), int(path.stem)).save(path)
        else:
            path.write_text(layout[path.relative_to(folder).as_posix()])
    return folder


def held(images, classes):
    pixels = images.load(GREY, classes)
    return dict(zip(pixels.values.ravel().tolist(), pixels.labels.tolist(), strict=True))


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_splits_and_classes(tmp_path, caplog, name):
    caplog.set_level(logging.INFO, "ap2zoo")
    data = open_data(build(tmp_path, LAYOUTS[name]))
    assert (data.classes, data.validation, data.main_is_training) == (["cat", "dog"], None, True)
    assert (held(data.main, data.classes), held(data.test, data.classes)) == ({1: 0, 2: 1}, {3: 0, 4: 1})
    assert "train: 2 images in 2 classes: cat (1), dog (1)\n  test: 2 images in 2 classes" in caplog.text
    several = open_data(tmp_path, multilabel=True)
    assert held(several.test, several.classes) == {3: [True, False], 4: [False, True]}


@pytest.mark.parametrize(
    "layout",
    [
        {"": "train/1 test/2"},
        {"": "train/train/1 test1/test1/2"},
        {"": "train/1 test/2", "train/metadata.csv": "file_name,text\n1.png,A cat asleep"},
        {"": "1 2", "scores.csv": "name,label\n1.png,cat\n2.png,dog"},
    ],
)
def test_neither_splits_nor_captions_nor_predictions_become_classes(tmp_path, layout):
    data = open_data(build(tmp_path, layout))
    assert (data.classes, data.main.labels) == ([], None)


@pytest.mark.parametrize(
    "test_labels", [{}, {"test.csv": "id\n3"}, {"test/metadata.csv": "file_name,label\n3.png,-1"}]
)
def test_a_test_split_without_labels_is_left_out(tmp_path, caplog, test_labels):
    layout = {"": "train/1 train/2 test/3", "train.csv": "id,breed\n1,cat\n2,dog", **test_labels}
    data = open_data(build(tmp_path, layout))
    assert (data.main.labels, data.test) == (["cat", "dog"], None)
    assert "no labels: 1 image of the test split" in caplog.text


@pytest.mark.parametrize(
    "classes",
    [
        ["freight_train", "toy_train"],
        ["test_negative", "test_positive"],
        ["car", "test_tube", "train"],
        ["invalid", "valid"],
        ["grade_1", "grade_2"],
    ],
)
def test_classes_may_mention_a_split(tmp_path, classes):
    assert open_data(build(tmp_path, {"": " ".join(f"{name}/1" for name in classes)})).classes == classes


@pytest.mark.parametrize(
    "folders",
    [
        "other train val",
        "seg_pred seg_test seg_train",
        "a b c d e f g h i j k test train",
        "cat dog test",
        "batch_1 batch_2",
        "images_001 images_002",
        "2024-05-01 2024-05-02",
        "100CANON 101CANON",
        "images masks",
        "cat dog unlabeled",
        "bus car train/steam",
    ],
)
def test_folders_that_may_be_no_classes_need_the_option(tmp_path, folders):
    build(tmp_path, {"": " ".join(f"{name}/1" for name in folders.split())})
    with pytest.raises(DataError, match="--folders classes"):
        open_data(tmp_path)
    assert (
        open_data(tmp_path, DataOptions(folders="classes")).classes == folders.replace("/steam", "").split()
    )
    assert open_data(tmp_path, DataOptions(folders="batches")).main.labels is None


@pytest.mark.parametrize("around", ["flower_photos", "download/flowers-v2"])
def test_folders_around_the_classes_are_looked_into(tmp_path, around):
    build(tmp_path, {"": f"{around}/cat/1 {around}/dog/2", f"{around}/LICENSE.txt": "Free"})
    assert open_data(tmp_path).main.labels == ["cat", "dog"]


def labels_file(folder, labels):
    (folder / "labels.csv").write_text("".join(f"{i}.png,{label}\n" for i, label in enumerate(labels)))
    return folder / "labels.csv"


@pytest.mark.parametrize("labels", [["Co"] * 9 + ["CO"], ["a", "a", "A"], ["turkey"] * 4 + ["Turkey"] * 3])
def test_spellings_that_may_be_two_classes_need_the_option(tmp_path, labels):
    folders = build(tmp_path / "folders", {"": " ".join(f"{label}/{i}" for i, label in enumerate(labels))})
    for source in (labels_file(tmp_path, labels), folders):
        with pytest.raises(DataError, match="--spellings merge or --spellings keep"):
            open_data(source)
        assert open_data(source, DataOptions(spellings="merge")).classes == [labels[0]]
        assert set(open_data(source, DataOptions(spellings="keep")).classes) == set(labels)


def test_a_slip_is_read_as_the_usual_spelling(tmp_path):
    assert open_data(labels_file(tmp_path, ["CAT.", *["cat"] * 5])).main.labels == ["cat"] * 6


def test_a_part_of_the_data_keeps_the_numbering_of_the_whole(tmp_path):
    build(tmp_path, {"": "1/1 2/2 3/3"})
    assert held(open_data(tmp_path).main.take(np.array([0, 1])), ["a", "b", "c"]) == {1: 0, 2: 1}


def test_a_row_of_totals_adds_no_class(tmp_path):
    with pytest.raises(DataError, match="No image labelled '2' exists"):
        open_data(build(tmp_path, {"": "1 2", "labels.csv": "id,label\n1,0\n2,1\nTotal,2"}))


def test_a_label_column_needs_a_label_file(tmp_path):
    build(tmp_path, {"": "arm/1 leg/2", "study.csv": "image_id,dx\n1,mel\n2,nv"})
    with pytest.raises(DataError, match="Give that file as --data"):
        open_data(tmp_path, DataOptions(label_column="dx"))


def test_an_unclear_label_file_beside_folders_needs_an_option(tmp_path):
    build(tmp_path, {"": "arm/1 leg/2", "metadata.csv": "image_id,dx,age\n1,mel,70\n2,nv,30"})
    with pytest.raises(DataError, match=r"'dx' and 'age'.*--label-column.*--folders classes"):
        open_data(tmp_path)
    assert open_data(tmp_path, DataOptions(folders="classes")).classes == ["arm", "leg"]
    assert open_data(tmp_path, DataOptions(label_column="dx")).classes == ["mel", "nv"]


@pytest.mark.parametrize("prefix", ["HAM10000_images_part_", "images_00", "imgs"])
def test_numbered_batches_of_images_are_no_classes_beside_an_unclear_label_file(tmp_path, prefix):
    build(tmp_path, {"": f"{prefix}1/1 {prefix}2/2", "metadata.csv": "image_id,dx,age\n1,mel,70\n2,nv,30"})
    with pytest.raises(DataError, match="Give --label-column"):
        open_data(tmp_path)


def test_a_misspelt_label_column_does_not_fall_back_on_the_folders(tmp_path):
    build(tmp_path, {"": "arm/1 leg/2", "metadata.csv": "image_id,dx\n1,mel\n2,nv"})
    with pytest.raises(DataError, match="has no column 'diagnosis'"):
        open_data(tmp_path, DataOptions(label_column="diagnosis"))


def test_the_only_label_file_is_left_out_with_the_option_that_would_help(tmp_path, caplog):
    open_data(build(tmp_path, {"": "1 2", "metadata.csv": "file_name,text\n1.png,cat\n2.png,dog"}))
    assert "If a column holds them, give --label-column" in caplog.text


def test_nothing_is_fitted_to_a_lone_test_split(tmp_path):
    data = open_data(build(tmp_path, {"": "test/cat/1 test/dog/2"}))
    assert data.for_evaluation().labels == ["cat", "dog"]
    with pytest.raises(DataError, match="only a test split"):
        data.for_calibration()


def test_two_label_files_that_differ_are_not_chosen_between(tmp_path):
    build(tmp_path, {"": "1 2", "labels.csv": "1.png,a\n2.png,b", "labels_v2.csv": "1.png,b\n2.png,b"})
    with pytest.raises(DataError, match=r"labels\.csv and .*labels_v2\.csv"):
        open_data(tmp_path)


def test_several_labels_become_a_matrix_in_the_models_order(tmp_path):
    build(tmp_path, {"": "1 2 3", "labels.csv": "path,sea,sky\n1.png,1,1\n9.png,1,0\n2.png,0,1\n3.png,0,0"})
    images = open_data(tmp_path, multilabel=True).main
    assert held(images, ["sky", "sand", "sea"]) == {1: [1, 0, 1], 2: [1, 0, 0], 3: [0, 0, 0]}


def test_a_split_of_several_labels_keeps_the_share_of_the_rarer_one():
    matrix = np.array([[True, i < 30] for i in range(130)])
    assert matrix[split_by_class(matrix, 0.1, seed=0)[1]].sum(0).tolist() == [13, 3]


def test_only_whole_words_name_a_split():
    assert [split_mentioned(name) for name in ("latest", "valve", "strain", "train_test")] == [None] * 4
