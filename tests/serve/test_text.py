from ap2serve.text import counted
from ap2serve.text_files import read_text


def test_only_one_takes_the_singular():
    assert [counted(count, "image") for count in (0, 1, 21)] == ["0 images", "1 image", "21 images"]
    assert [counted(count, "class is", "classes are") for count in (1, 2)] == ["1 class is", "2 classes are"]


def test_a_named_encoding_leaves_a_file_in_utf_8_as_it_is(tmp_path):
    for encoding in ("utf-8", "cp1252"):
        (tmp_path / "classes.txt").write_text("Größe\nTür", encoding)
        assert read_text(tmp_path / "classes.txt", "cp1252") == "Größe\nTür"
