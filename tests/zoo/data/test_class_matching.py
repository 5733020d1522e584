import pytest

from ap2serve.errors import DataError
from ap2zoo.data.class_matching import class_indices, name_key


@pytest.mark.parametrize(
    "names",
    [
        ["Ankle boot", "AnkleBoot", "ankle_boot.", "09-ankle-boot", "9: Ankle boot", "n01234567 ankle boot"],
        ["T-shirt/top", "t_shirt_top", "0 T-shirt top"],
        ["Class 01", "class_1", "class-1"],
        ["7", "007", "7.0"],
        ["Käse", "Ka\u0308se"],
    ],
)
def test_spellings_of_one_name_share_a_key(names):
    assert len(set(map(name_key, names))) == 1


def test_signs_numbers_and_symbols_keep_names_apart():
    names = [
        "A",
        "A+",
        "A-",
        "1",
        "-1",
        "1.5",
        "1.05",
        "15",
        "0",
        "10",
        "C#",
        "♠",
        "♥",
        ".",
        "3d",
        "d",
        "1.5 l",
    ]
    assert len(set(map(name_key, names))) == len(names)


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        (["ankle_boot", "BAG"], ["Bag", "Ankle boot"], [1, 0]),
        (["CO", "Co"], ["Co", "CO"], [1, 0]),
        (["001.Red", "002.Green"], ["green", "red"], [1, 0]),
        (["red", "green"], ["0 green", "1 red"], [1, 0]),
        (["20_km", "10_km"], ["10 km", "20 km"], [1, 0]),
        (
            ["maillot, tank suit", "tench", "maillot"],
            ["tench, Tinca", "maillot", "maillot, tank suit"],
            [2, 0, 1],
        ),
        (["n02085620-Chihuahua", "n01440764"], ["n01440764 tench", "n02085620 dog"], [1, 0]),
        (["02", "0.0"], ["a", "b", "c"], [2, 0]),
        (["class_3", "class_1"], ["a", "b", "c"], [2, 0]),
        (["1", "2"], ["2", "1"], [1, 0]),
        (["2", "10"], ["grade 1", "grade 10", "grade 2"], [2, 1]),
    ],
)
def test_labels_find_their_classes_by_name_or_id(labels, classes, indices):
    assert class_indices(labels, classes).tolist() == indices


@pytest.mark.parametrize(
    ("labels", "classes", "cause"),
    [
        (["co"], ["Co", "CO"], "fits the classes 'Co', 'CO'"),
        (["Co", "CO"], ["Co", "Ni"], "both fit"),
        (["2 doors", "van"], ["4 doors", "van"], "does not know: '2 doors'"),
        (["1", "2"], ["a", "b", "c"], "could mean 'b' or 'a'"),
        (["0", "1", "2"], ["1", "2", "3"], "does not know: '0'"),
        (["n00000001", "n00000002"], ["cat", "dog"], "does not know"),
    ],
)
def test_a_doubtful_match_is_refused(labels, classes, cause):
    with pytest.raises(DataError, match=cause):
        class_indices(labels, classes)


def test_imagenet_s_ids_need_its_classes_in_its_own_order():
    ids = ["n01440764", *(f"n0200{i:04}" for i in range(998)), "n15075141"]
    classes = ["tench, Tinca tinca", *(f"animal {i}" for i in range(998)), "toilet tissue"]
    assert class_indices(ids[5:2:-1], classes, ids).tolist() == [5, 4, 3]
    with pytest.raises(DataError, match=r"(?s)does not know.*ap2 train.*without labels"):
        class_indices(ids, sorted(classes))
