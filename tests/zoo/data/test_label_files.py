import json
import unicodedata

import pytest

from ap2serve.errors import DataError
from ap2zoo.data.label_files import read_label_file
from ap2zoo.data.options import DataOptions

CLEAN = 'path,label\nimg/a.png,cat\nimg/b.JPG,"Käse, alt"\nimg/c.jpg,cat\n'
ENTRIES = [("img/a.png", "cat"), ("img/b.JPG", "Käse, alt"), ("img/c.jpg", "cat")]
SAVED_AS = {
    "clean": CLEAN.encode(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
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
}


def read(folder, content, name="labels.csv", multilabel=False, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    entries = read_label_file(folder / name, DataOptions(**options), multilabel)
    return [(file.relative_to(folder).as_posix(), "+".join(labels)) for file, labels, *_ in entries]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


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
        (b"path,label\na.png,dog, large\n", "line 2: there are more cells"),
        (b"a.png,cat,train\n", "columns '2' and '3'"),
        (b"path,label,class\na.png,0,cat\n", "'label' and 'class'"),
        (b'path,label\na.png,"cat\nb.png,dog\n', "unclosed quote"),
        (b"path,cat,dog\na.png,1,0\nb.png,0,1\nc.png,0,x\n", "line 4: the column 'dog' has 'x'"),
        (b"path,kind,size\na.png,cat,9\n", "'kind' and 'size'.*--label-column"),
        (b"path,label,split\na.png,cat,train\na.png,cat,test\n", "both the train and the test"),
        (b"path,label,split\na.png,cat,train\nb.png,cat,holdout\n", "line 3: 'holdout' is no split"),
        (b'path,label\na.png,"[{""x"": 1}]"\n', "no class name"),
        (b"annotation_id,choice,image\n1,cat,a.png\n2,dog,a.png\n", "Keep one annotation"),
    ],
)
def test_doubt_stops_the_run_with_its_place(tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, content)


def task(image, *annotations):
    """Label Studio's full JSON. None stands for an annotation that was skipped."""

    def annotation(choices):
        result = {"from_name": "animal", "to_name": "image", "type": "choices", "value": {"choices": choices}}
        return {"id": 1, "was_cancelled": choices is None, "result": [result] if choices else []}

    data = {"image": image, "label": "a hint"}
    return {
        "data": data,
        "annotations": [*map(annotation, annotations)],
        "predictions": [annotation(["owl"])],
    }


def coco(*categories, **more):
    """Image 0 has the first category, and image 1 the second."""
    return json.dumps(
        {
            "categories": [{"id": 7, "name": "dog"}, {"id": 9, "name": "cat"}],
            "images": [
                {"id": i + 5, "file_name": name} for i, name in enumerate(["0.jpg", "1.png", "2.jpg"])
            ],
            "annotations": [{"image_id": i + 5, "category_id": c, **more} for i, c in enumerate(categories)],
        }
    )


CVAT = """<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>
<image id="0" name="0.jpg" subset="default"><tag label="cat"/><box label="ear"/></image>
<image id="1" name="1.png" subset="default"><tag label="dog"/></image><image id="2" name="2.jpg"/></annotations>"""
STUDIO_HEADER = '"annotation_id","annotator","choice","created_at","id","image","lead_time","updated_at"\n'
ONE_EACH = {
    "kaggle.csv": "id,breed\n0,cat\n1,dog\n",
    "indexed.csv": ",id,breed\n1,0,cat\n0,1,dog\n",
    "elsewhere.csv": "path,label\n/kaggle/input/pets/photos/0.jpg,cat\nC:\\pets\\photos\\1.png,dog\n",
    "spaces.txt": "0.jpg cat\n1.png dog\n",
    "val_annotations.txt": "0.jpg\tcat\t0\t32\t44\t62\n1.png\tdog\t52\t55\t57\t59\n",
    "LOC_val_solution.csv": "ImageId,PredictionString\n0,cat 1 2 3 4 cat 5 6 7 8 \n1,dog 1 2 3 4\n",
    "_classes.csv": "filename, Unlabeled, cat, dog\n0.jpg, 0, 1, 0\n1.png, 0, 0, 1\n2.jpg, 1, 0, 0\n",
    "isic.csv": "image,cat,dog\n0,1.0,0.0\n1,0.0,1.0\n",
    "metadata.jsonl": '{"file_name": "photos/0.jpg", "label": "cat", "text": "a"}\n\n'
    '{"label": ["dog"], "file_name": "photos/1.png"}\n',
    "coco.json": coco(9, 7),
    "cvat.xml": CVAT,
    "mapping.json": '{"0.jpg": "cat", "1.png": "dog"}',
    "studio.csv": STUDIO_HEADER + '1,"1","cat","2024",1,"/data/upload/3/0a1b2c3d-0.jpg",1.5,"2024"\n'
    '2,"1","dog","2024",2,"/data/local-files/?d=my%20pets/1.png",1.5,"2024"\n"","","","",3,"s3://b/2.jpg","",""\n',
    "studio.json": json.dumps(
        [
            task("s3://b/0.jpg", ["cat"], None, ["cat"]),
            task("https://h.test/1.png?s=a/b", ["dog"]),
            task("2.jpg"),
        ]
    ),
}


@pytest.mark.parametrize("name", ONE_EACH)
def test_what_the_common_sources_export(tmp_path, name):
    touch(tmp_path, "photos/0.jpg", "photos/1.png", "photos/2.jpg")
    assert read(tmp_path, ONE_EACH[name], name) == [("photos/0.jpg", "cat"), ("photos/1.png", "dog")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("boxes.json", coco(9, 7, bbox=[0, 0, 5, 5]), "'2.jpg' has no label"),
        ("damaged.json", coco(8), "COCO"),
        ("boxes.xml", CVAT.replace("<tag", "<box"), "CVAT's, and has no tags"),
    ],
)
def test_boxes_do_not_pass_for_the_labels_of_all_images(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, content, name)


SEVERAL = {
    "_classes.csv": "filename, cat, target\na.jpg, 1, 1\nb.jpg, 0, 1\nc.jpg, 0, 0\n",
    "pandas.csv": "path,labels\na.jpg,\"['cat', 'target']\"\nb.jpg,['target']\nc.jpg,[]\n",
    "long.csv": "path,label\na.jpg,cat\nb.jpg,target\na.jpg,target\n",
    "metadata.jsonl": "\n".join(
        json.dumps({"file_name": file, "labels": labels})
        for file, labels in (("a.jpg", ["cat", "target"]), ("b.jpg", ["target"]), ("c.jpg", []))
    ),
    "studio.csv": 'annotation_id,choice,image\n1,"{""choices"":[""cat"",""target""]}",a.jpg\n2,target,b.jpg\n3,,c.jpg',
    "min.json": json.dumps(
        [
            {"image": "a.jpg", "id": 1, "pet": {"choices": ["cat", "target"]}, "annotation_id": 1},
            {"image": "b.jpg", "id": 2, "pet": "target", "annotation_id": 2},
            {"image": "c.jpg", "id": 3, "annotation_id": 3},
        ]
    ),
    "studio.json": json.dumps(
        [task("a.jpg", ["cat", "target"]), task("b.jpg", ["target"]), task("c.jpg", [])]
    ),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_labels_need_the_multilabel_task(tmp_path, name):
    expected = [("a.jpg", "cat+target"), ("b.jpg", "target"), ("c.jpg", "")]
    assert read(tmp_path, SEVERAL[name], name, multilabel=True) == expected[: 2 if name == "long.csv" else 3]
    with pytest.raises(DataError, match=r"a\.jpg.*--task multilabel"):
        read(tmp_path, SEVERAL[name], name)


def test_joined_labels_are_split_or_kept_only_when_asked(tmp_path):
    with pytest.raises(DataError, match=r"--label-separator '\|'"):
        read(tmp_path, "path,tags\na.jpg,haze|road\nb.jpg,haze|sea\n", multilabel=True)
    content = "path,tags\na.jpg,haze road\nb.jpg,haze\nc.jpg,road\n"
    with pytest.raises(DataError, match="--label-separator ' '"):
        read(tmp_path, content)
    assert read(tmp_path, content, label_separator="")[0] == ("a.jpg", "haze road")
    assert read(tmp_path, content, multilabel=True, label_separator=" ")[0] == ("a.jpg", "haze+road")


def test_lists_of_zeros_and_ones_are_flags_and_other_lists_are_classes(tmp_path):
    for lists, expected in ((("[0,1,1]", "[1,0,0]"), ["1+2", "0"]), (("[0,1]", "[1]"), ["0+1", "1"])):
        rows = read(tmp_path, "path;labels\na.jpg;{}\nb.jpg;{}".format(*lists), multilabel=True)
        assert [labels for _, labels in rows] == expected


def test_options_name_the_columns_and_the_folder(tmp_path):
    touch(tmp_path, "small/7.jpg", "large/7.jpg", "large/8.jpg")
    content = "Scan,Mask,Finding,Sick,Old\n7,8,spot,1,0\n"
    with pytest.raises(DataError, match="--image-column"):
        read(tmp_path, content)
    with pytest.raises(DataError, match=r"could be .*large/7.jpg or .*small/7.jpg.*--image-folder"):
        read(tmp_path, content, image_column="scan", label_column="Finding")
    chosen = {"image_column": "scan", "image_folder": tmp_path / "small"}
    for column, label in (("Finding", "spot"), ("4", "1"), (["Sick", "Old"], "Sick")):
        assert read(tmp_path, content, label_column=column, **chosen) == [("small/7.jpg", label)]
    with pytest.raises(DataError, match=r"no column 'dx'\. Its columns are 'Scan'"):
        read(tmp_path, content, label_column="dx", **chosen)


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path):
    touch(tmp_path, "train/1.jpg", "test/1.jpg", "test/2.jpg", "all/cat/1.png", "all/dog/2.png")
    assert read(tmp_path, "id,label\n1.jpg,a\n2.jpg,b\n", "train.csv") == [
        ("train/1.jpg", "a"),
        ("2.jpg", "b"),
    ]
    assert read(tmp_path, "cat/1.png,a\ncat/2.png,b\n") == [("all/cat/1.png", "a"), ("cat/2.png", "b")]


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1252", ["Käse", "été"]),
        ("cp1251", ["кошка", "да"]),
        ("cp932", ["不良品", "ソファ"]),
        ("shift_jis", ["猫", "ポンプ"]),
    ],
)
def test_an_older_encoding_is_read_only_by_name(tmp_path, encoding, labels):
    content = "a.png,{}\nb.png,{}\n".format(*labels).encode(encoding)
    assert [label for _, label in read(tmp_path, content, encoding=encoding)] == labels
    with pytest.raises(DataError, match="--encoding"):
        read(tmp_path, content)


@pytest.mark.parametrize("labels", [["猫", "犬"], ["傷", "ok"], ["5°", "10°"]])
def test_valid_utf_8_is_read_as_that(tmp_path, labels):
    rows = read(tmp_path, "path,label\n" + "".join(f"img/p{i}.jpg,{labels[i % 2]}\n" for i in range(60)))
    assert [label for _, label in rows[:2]] == labels
