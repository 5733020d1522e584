from ap2serve.text import counted


def test_only_one_takes_the_singular():
    assert [counted(count, "image") for count in (0, 1, 21)] == ["0 images", "1 image", "21 images"]
    assert [counted(count, "class is", "classes are") for count in (1, 2)] == ["1 class is", "2 classes are"]
