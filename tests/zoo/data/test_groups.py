import pytest

from ap2serve.errors import DataError, OptionError
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import open_data
from tests.zoo.data.test_layouts import build

LISTED = "path,label,split,{}\n1.png,cat,train,Ann\n2.png,dog,train,\n3.png,cat,test.,ANN\n"


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize(("heading", "column"), [("Group", None), ("owner", "owner"), ("owner", "4")])
def test_a_column_declares_the_items(tmp_path, heading, column, multilabel):
    build(tmp_path, {"": "1 2 3", "labels.csv": LISTED.format(heading)})
    data = open_data(tmp_path, DataOptions(group_column=column), multilabel=multilabel)
    assert (data.main.groups, data.test.groups) == (["Ann", None], ["Ann"])


def test_an_item_has_one_name_in_joined_sources(tmp_path):
    sources = [
        str(build(tmp_path / str(k), {"": "1", "labels.csv": f"path,label,group\n1.png,cat,{name}"}))
        for k, name in enumerate(["Ann", "ANN"])
    ]
    assert open_data(sources).main.groups == ["Ann", "Ann"]


def test_a_column_called_group_holds_the_labels_only_if_it_is_named(tmp_path):
    build(tmp_path, {"": "1 2", "labels.csv": "path,group\n1.png,a\n2.png,b"})
    with pytest.raises(DataError, match="--label-column group"):
        open_data(tmp_path)
    images = open_data(tmp_path, DataOptions(label_column="group")).main
    assert (images.labels, images.groups) == (["a", "b"], None)
    (tmp_path / "labels.csv").write_text("path,group,species\n1.png,a,cat\n2.png,b,dog")
    images = open_data(tmp_path).main
    assert (images.labels, images.groups) == (["cat", "dog"], ["a", "b"])


@pytest.mark.parametrize(
    ("cells", "folders", "labels"),
    [
        ("dog dog cat", None, "dog dog cat"),
        ("0 1 0", None, "cat dog cat"),
        ("dog dog cat", "classes", "cat dog cat"),
    ],
)
def test_a_label_file_above_the_splits_counts_for_more_than_their_class_folders(
    tmp_path, cells, folders, labels
):
    rows = "path,label,group\ntrain/cat/1.png,{},Ann\ntrain/dog/2.png,{},Bo\ntest/cat/3.png,{},Ann"
    build(tmp_path, {"": "train/cat/1 train/dog/2 test/cat/3", "labels.csv": rows.format(*cells.split())})
    data = open_data(tmp_path, DataOptions(folders=folders))
    assert [*data.main.labels, *data.test.labels] == labels.split()
    assert data.test.groups == (None if folders else ["Ann"])


def test_a_pattern_is_searched_below_the_data_s_folder(tmp_path):
    folder = build(tmp_path / "p9", {"": "train/cat/p1/1 train/dog/2 test/cat/p1/3 test/dog/p2/4"})
    data = open_data(folder, DataOptions(group_pattern=r"/p(\d)/"))
    assert (data.main.groups, data.test.groups) == (["1", None], ["1", "2"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group_pattern": r"\d"}, "captures nothing"),
        ({"group_pattern": "("}, "no regular expression"),
        ({"group_pattern": "(x)"}, "matches no path, such as cat/1.png"),
        ({"group_column": "patient"}, "column 'patient'"),
        ({"group_column": "a", "group_pattern": "(.)"}, "either"),
    ],
)
@pytest.mark.parametrize("labels", [{}, {"labels.csv": "path,label\ncat/1.png,cat\ndog/2.png,dog"}])
def test_an_option_that_declares_nothing_is_refused(tmp_path, labels, options, cause):
    with pytest.raises((DataError, OptionError), match=cause):
        open_data(build(tmp_path, {"": "cat/1 dog/2", **labels}), DataOptions(**options))
