import unicodedata

import pytest

from ap2serve.errors import DataError
from ap2zoo.data.label_csv import read_label_csv

CLEAN = 'path,label\nimg/a.png,cat\nimg/b.JPG,"Käse, alt"\nimg/c.jpg,cat\n'
ENTRIES = [("img/a.png", "cat"), ("img/b.JPG", "Käse, alt"), ("img/c.jpg", "cat")]
SAVED_AS = {
    "clean": CLEAN.encode(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "semicolons": "path;label\nimg/a.png;cat\nimg/b.JPG;Käse, alt\nimg/c.jpg;cat".encode(),
    "tabs, no header, label first": "cat\timg/a.png\nKäse, alt\timg/b.JPG\ncat\timg/c.jpg\n".encode(),
    "title and empty rows": ("Photos, May\n\n" + CLEAN.replace("cat\n", "cat\n,\n\n")).encode(),
    "unknown headings": CLEAN.replace("path,label", "Datei,Tier").encode(),
    "spaces and backslashes": CLEAN.replace("/", "\\").replace("g,", "g , ").encode(),
    "more columns": ',Class,File name\n0,cat,img/a.png\n1,"Käse, alt",img/b.JPG\n2,cat,img/c.jpg\n'.encode(),
    "header repeated": CLEAN.replace("img/c", "path,label\nimg/c").encode(),
    "another spelling": CLEAN.replace("c.jpg,cat", "c.jpg,CAT.").encode(),
}


def read(folder, content):
    (folder / "labels.csv").write_bytes(content)
    return [
        (file.relative_to(folder).as_posix(), label) for file, label in read_label_csv(folder / "labels.csv")
    ]


@pytest.mark.parametrize("way", SAVED_AS)
def test_each_way_of_saving_gives_the_same_rows(tmp_path, way):
    assert read(tmp_path, SAVED_AS[way]) == ENTRIES


def test_numbers_and_single_letters_stay_as_typed(tmp_path):
    rows = read(tmp_path, b"a.png,007\nb.png,7\nc.png,A\nd.png,a\n")
    assert [label for _, label in rows] == ["007", "7", "A", "a"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "No row"),
        (b"path,label\na.png,cat\nb.png,\n", "line 3: 'b.png' has no label"),
        (b"path,label\na.png,dog, large\n", "line 2 has more cells"),
        (b"a.png,cat,train\n", "2 columns"),
        (b"path,label,class\na.png,0,cat\n", "'label' and 'class'"),
        (b'path,label\na.png,"cat\nb.png,dog\n', "unclosed quote"),
    ],
)
def test_doubt_stops_the_run_with_its_place(tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, content)
