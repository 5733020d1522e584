"""What the commands say about the files that they write, and about one of a thing."""

import re

import pytest

from tests.serve.helpers import SAMPLES
from tests.serve.houses import HOUSES, write_houses

ONE_AS_MANY = re.compile(r"(?<![\d.,])\b1 (?:[a-z-]+ )?(?:images|classes|rows|steps|labels|files)\b")


def one_photo(folder, content=SAMPLES[8]):
    folder.mkdir(exist_ok=True)
    (folder / "0.png").write_bytes(content)
    return folder


def test_evaluate_names_the_file_that_it_wrote(ap2, tmp_path):
    words = ["evaluate", "--model", HOUSES, "--data", write_houses(tmp_path / "test.csv", 20, 0)]
    written, printed = ap2(*words, "--out", tmp_path / "report.json"), ap2(*words, "--format", "json")
    assert written.stderr.endswith(f"Wrote {tmp_path / 'report.json'}\n")
    assert written.stdout == ""
    assert (tmp_path / "report.json").read_text("utf-8") == printed.stdout
    assert "Wrote" not in printed.output


def test_one_labelled_image(ap2, tmp_path):
    one_photo(tmp_path / "Bag")
    sizes = ["--reference-images", 1, "--reference-samples", 30]
    output = ap2("evaluate", "--data", tmp_path, "--methods", "ap2", *sizes).output
    for words in ("1 image in 1 class:", "Quality on 1 image,", "mc-30 on 1 image,"):
        assert words in output
    assert not ONE_AS_MANY.search(output)


@pytest.mark.parametrize(
    ("words", "content", "expected"),
    [
        (["evaluate", "--data"], SAMPLES[8], "1 is too few"),
        (["diagnose", "--samples", 2, "--data"], SAMPLES[8], "on 1 image, against 2 samples"),
        (["diagnose", "--data"], b"no picture", "The only image cannot be read."),
        (["predict"], b"no picture", "1 of 1 file could not be read."),
    ],
    ids=["evaluate", "diagnose", "diagnose-unreadable", "predict-unreadable"],
)
def test_one_unlabelled_image(ap2, tmp_path, words, content, expected):
    output = ap2(*words, one_photo(tmp_path, content)).output
    assert expected in output
    assert not ONE_AS_MANY.search(output)


def test_one_row(ap2, tmp_path):
    data = ["--model", HOUSES, "--data", write_houses(tmp_path / "test.csv", 1, 0)]
    assert "Quality on 1 row," in ap2("evaluate", *data).output
    assert "and there is 1." in ap2("calibrate", *data, "--out", tmp_path / "new").output


def test_one_step(ap2, tmp_path):
    table = write_houses(tmp_path / "houses.csv", 60, 0)
    result = ap2("train", "--data", table, "--target", "price", "--out", tmp_path / "new", "--effort", 1e-6)
    assert "for 1 step\n" in result.output
    assert not ONE_AS_MANY.search(result.output)
