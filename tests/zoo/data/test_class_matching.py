import pytest

from ap2zoo.data.class_matching import name_key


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
