import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pyarrow.fs import LocalFileSystem

from ap2serve import Predictor
from ap2serve.bulk import output
from ap2serve.bulk.rows import Scorer
from ap2serve.bulk.storage import Location
from tests.serve.decisive import CLASSES, decisive_bundle
from tests.serve.helpers import AP2, SAMPLES, copy_bundle, eventually

NAMES = [f"photos/{index}.png" for index in range(10)]
SCORE = ("predict", "photos", "--out", "scores.parquet")


def scores(out="scores.parquet"):
    return pd.read_parquet(out)


def test_rows_are_the_predictors_and_the_summary_counts_them(ap2):
    model = decisive_bundle(Path("model"))
    Path("photos/broken.jpg").write_bytes(b"?")
    result = ap2(*SCORE, "--model", model, "--max-error", 0.01, "--compare", "ap1")
    wanted = Predictor.load(model, threads=1).predict(NAMES, max_error=0.01, compare="ap1").predictions
    rows = scores().to_dict("records")
    assert [row["name"] for row in rows] == [*NAMES, "photos/broken.jpg"]
    assert set(rows[0]) == {*wanted[0].model_dump(exclude={"id", "audit"}), "error", "code"}
    for row, prediction in zip(rows, wanted, strict=False):
        assert (row["label"], row["decision"]) == (prediction.label, prediction.decision)
        assert list(row["prediction_set"]) == prediction.prediction_set
        np.testing.assert_allclose(row["variances"], prediction.variances, atol=1e-5)
        plain = prediction.comparisons["ap1"].probabilities
        np.testing.assert_allclose(row["comparisons"]["ap1"]["probabilities"], plain, atol=1e-5)
    assert (rows[-1]["code"], rows[-1]["probabilities"]) == ("unsupported_format", None)
    accepted = sum(prediction.decision == "accept" for prediction in wanted)
    unfamiliar = sum(prediction.unfamiliar for prediction in wanted)
    assert 0 < accepted < 10
    assert [line.strip() for line in result.stdout.splitlines()[1:]] == [
        f"{accepted} accepted",
        f"{10 - accepted} to review",
        f"{unfamiliar} unfamiliar",
        "1 unreadable",
    ]
    assert (result.exit_code, "11/11" in result.stderr, "broken.jpg" in result.stderr) == (0, True, True)


def test_the_summary_claims_and_advises_only_what_the_model_offers(ap2):
    model = decisive_bundle(Path("model"))
    assert "--max-error" in ap2(*SCORE, "--model", model).stdout
    sampled = ap2("predict", NAMES[0], "--model", model, "--method", "mc-2", "--out", "sampled.csv").stdout
    assert ("has 1 image." in sampled, "--max-error" in sampled) == (True, False)
    capabilities = {"dropout": True, "input_noise": False, "novelty": False}
    raw = copy_bundle(Path("raw"), calibration={}, capabilities=capabilities)
    summary = ap2("predict", "photos", "--model", raw, "--out", "raw.csv").stdout
    assert [line.strip() for line in summary.splitlines()[1:]] == [
        "0 unreadable",
        "The model cannot tell which images are unfamiliar until it is calibrated.",
    ]


def test_a_killed_run_is_finished_by_the_same_command(ap2):
    Path("many").mkdir()
    names = [f"many/{index:04}.png" for index in range(400)]
    for index, name in enumerate(names):
        os.link(NAMES[index % 10], name)
    arguments = ["predict", "many", "--out", "scores.parquet", "--threads", "2", "--method", "ap1"]
    stalling = (
        "import time; from ap2serve.bulk import output; from ap2serve.cli import main;"
        "output._PART_ROWS = 100; add = output.Output.add;"
        "output.Output.add = lambda *given: (add(*given), time.sleep(600)); main()"
    )
    with subprocess.Popen([sys.executable, "-c", stalling, *arguments], stderr=subprocess.DEVNULL) as run:
        try:
            eventually(lambda: any(Path("scores.parquet").glob("part-*")), timeout_s=180)
            assert "Another run is writing" in ap2(*arguments).stderr
        finally:
            run.send_signal(signal.SIGKILL)
    done = len(scores())
    assert 0 < done < 400
    assert f"400 images, {done} of them from an earlier run" in ap2(*arguments).stdout
    assert list(scores()["name"]) == names


class Killed(BaseException):
    pass


@pytest.mark.parametrize("out", ["scores.parquet", "scores.jsonl"])
def test_a_stop_at_every_change_to_the_disk_leaves_each_image_once(ap2, monkeypatch, out):
    """Each run gets one step further than the one before, and once dead can neither write nor tidy up."""
    left = 0

    def step():
        nonlocal left
        left -= 1
        if left < 0:
            raise Killed

    class Dying(LocalFileSystem):
        def move(self, *paths):
            step()
            super().move(*paths)

        def delete_file(self, path):
            step()
            super().delete_file(path)

    monkeypatch.setattr("ap2serve.bulk.storage.LocalFileSystem", Dying)
    monkeypatch.setattr(output, "_PART_ROWS", 4)
    Path("photos/2-broken.png").write_bytes(b"")
    for steps in range(30):
        left = steps // 2
        try:
            result = ap2("predict", "photos", "--out", out, "--threads", 1)
            break
        except Killed:
            pass
    found = scores() if out.endswith("parquet") else pd.read_json(out, lines=True)
    assert (result.exit_code, steps > 3) == (0, True)
    assert list(found["name"]) == [*NAMES, "photos/2-broken.png"]
    assert not list(Path().rglob(".writing*"))


def test_a_second_run_scores_only_new_and_mended_files(ap2, monkeypatch):
    Path("photos/mended.png").write_bytes(b"")
    ap2(*SCORE, "gone.png", "photos/0.png", Path("photos").absolute())
    for name in ("mended", "new"):
        Path(f"photos/{name}.png").write_bytes(SAMPLES[0])
    seen, score = [], Scorer.rows
    monkeypatch.setattr(Scorer, "rows", lambda *given: seen.extend(given[1]) or score(*given))
    ap2("predict", "./photos/", "--out", "scores.parquet/")
    assert sorted(name for name, _ in seen) == ["photos/mended.png", "photos/new.png"]
    assert list(scores()["name"]) == [*NAMES, "photos/mended.png", "photos/new.png", "gone.png"]
    assert scores()["error"].count() == 1


def test_another_model_or_option_is_refused_and_a_drawn_seed_is_kept(ap2):
    sampled = ("--out", "scores.parquet", "--method", "mc-3")
    ap2("predict", "photos/0.png", *sampled)
    copy_bundle(Path("edited"), quality={})
    for change, cause in [
        (("--model", "mnist"), "and this is mnist version"),
        (("--model", "edited"), "another bundle of that name"),
        (("--top-k", 2), "scored with no --top-k, and this run has --top-k 2"),
        (("--seed", 1), "this run has --seed 1"),
    ]:
        result = ap2("predict", "photos", *sampled, *change)
        assert (result.exit_code, len(scores())) == (1, 1)
        assert cause in result.stderr
    Path("again.png").write_bytes(SAMPLES[0])
    ap2("predict", "again.png", *sampled)
    np.testing.assert_array_equal(*scores()["probabilities"])


@pytest.mark.parametrize("out", ["mine.parquet", "mine.csv", "folder.parquet"])
def test_other_files_are_never_written_over(ap2, out):
    mine = Path(out, "data") if out.startswith("folder") else Path(out)
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    assert "Choose another --out" in ap2("predict", "photos", "--out", out).stderr
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["photos", "--out", "scores.xlsx"], "End it in .parquet"),
        (["photos", "--out", "photos/0.png/scores.parquet"], "0.png"),
        (["photos", "--out", "scores.csv", "--format", "json"], "The name of --out"),
        (["--files-from", "nowhere", "--out", "scores.csv"], "nowhere cannot be read"),
        (["--files-from", os.devnull, "--out", "scores.csv"], "There are no images"),
        (["photos", "--out", "nothing://a/scores.csv"], "nothing://a/ cannot be opened"),
        (["s3://bucket/photos"], "only with --out"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(ap2, arguments, cause):
    result = ap2("predict", *arguments)
    assert (result.exit_code, len(result.stderr.splitlines()), os.listdir()) == (1, 1, ["photos"])  # noqa: PTH208
    assert cause in result.stderr


def test_a_damaged_part_is_named(ap2):
    ap2(*SCORE)
    part = next(Path("scores.parquet").glob("part-*"))
    part.write_bytes(part.read_bytes()[:-10])
    assert f"{part} is damaged" in ap2(*SCORE).stderr


def test_csv_and_json_lines_equal_what_is_printed(ap2):
    Path("photos/broken.png").write_bytes(b"")
    given = ("predict", "photos", "--compare", "ap1", "--top-k", 3)
    ap2(*given, "--out", "scores.CSV")
    printed = pd.read_csv(io.StringIO(ap2(*given, "--format", "csv").stdout))
    pd.testing.assert_frame_equal(pd.read_csv("scores.CSV"), printed, atol=1e-5)
    ap2(*given, "--out", "scores.jsonl")
    *rows, bad = map(json.loads, Path("scores.jsonl").read_text().splitlines())
    reply = json.loads(ap2(*given, "--format", "json").stdout)
    assert [row["class_indices"] for row in rows] == [p["class_indices"] for p in reply["predictions"]]
    assert reply["errors"][0].items() <= bad.items()


def test_csv_escapes_control_characters_and_quotes_a_bar(ap2):
    classes = [{"Shirt": '"a|b', "Bag": "two\rlines"}.get(name, name) for name in CLASSES]
    manifest = decisive_bundle(Path("model")) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"classes": classes}))
    text = ap2("predict", "photos", "--model", "model", "--coverage-per-class", "--format", "csv").stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    found = list(csv.reader([row["prediction_set"] for row in rows], delimiter="|"))
    wanted = Predictor.load("model", threads=1).predict(NAMES, coverage_per_class=True).predictions
    assert found == [[name.replace("\r", "\\r") for name in p.prediction_set] for p in wanted]
    assert any('"a|b' in members for members in found)
    assert "probability:two\\rlines" in rows[0]


def test_a_list_as_people_save_it(ap2):
    odd = ["é, 1.png", " space.png", os.fsdecode(b"\xff.png")]
    for name in odd:
        Path(name).write_bytes(SAMPLES[0])
    lines = ["\ufeffphotos/3.png", "", '"photos/1.png"', "  photos/2.png\t", "photos/3.png", *odd]
    Path("list.txt").write_bytes(os.fsencode("\r\n".join(lines)))
    for _ in range(2):
        ap2("predict", "--files-from", "list.txt", "--out", "scores.parquet")
    assert list(scores()["name"]) == [NAMES[3], NAMES[1], NAMES[2], *odd[:2], "\\udcff.png"]
    assert scores()["error"].count() == 0
    assert len(ap2("predict", "--files-from", "-", input="photos/1.png\n").stdout.splitlines()) == 2
    Path("list.txt").write_text("photos/1.png\n", encoding="utf-16")
    assert "UTF-16" in ap2("predict", "--files-from", "list.txt").stderr
    for encoding in ("utf-16", "cp1252"):
        Path("list.txt").write_text(odd[0], encoding)
        assert odd[0] in ap2("predict", "--files-from", "list.txt", "--encoding", encoding).stdout
    assert "is not in utf-16" in ap2("predict", "--files-from", "list.txt", "--encoding", "utf-16").stderr


def test_it_needs_neither_torch_nor_ray_and_names_its_extra(ap2):
    def without(*modules):
        code = (
            f"import sys; sys.modules.update(dict.fromkeys({modules})); from ap2serve.cli import main; main()"
        )
        return subprocess.run([AP2[0], "-c", code, *SCORE], capture_output=True, text=True, timeout=120)

    assert "pip install '.[bulk]'" in without("pyarrow").stderr
    assert without("torch", "ray").returncode == 0


@pytest.mark.parametrize("out", ["scores.csv", "scores.jsonl"])
def test_an_edited_file_is_kept_and_an_unedited_one_grows(ap2, out):
    for count in (1, 2):
        assert ap2("predict", *NAMES[:count], "--out", out).exit_code == 0
    edited = "".join(Path(out).read_text().splitlines(keepends=True)[:-1])
    Path(out).write_text(edited)
    assert "has been edited" in ap2("predict", "photos", "--out", out).stderr
    Path(out).rename("mine")
    assert Path("mine").read_text() == edited
    assert "10 images, 2 of them" in ap2("predict", "photos", "--out", out).stdout


def test_a_file_that_is_edited_during_the_run_is_kept(ap2, monkeypatch):
    score = Scorer.rows
    monkeypatch.setattr(Scorer, "rows", lambda *given: Path("s.csv").write_text("mine") and score(*given))
    assert "has been edited" in ap2("predict", NAMES[0], "--out", "s.csv").stderr
    assert Path("s.csv").read_text() == "mine"


def test_files_among_the_parts_are_left_alone(ap2):
    ap2(*SCORE)
    mine = [Path("scores.parquet", n) for n in (".unfinished-notes", "unreadable-list.parquet", "part-1.txt")]
    for path in mine:
        path.write_text("mine")
    assert ap2(*SCORE).exit_code == 0
    assert {path.read_text() for path in mine} == {"mine"}


def test_relative_names_tie_a_job_to_its_folder(ap2, monkeypatch, tmp_path):
    out = ("--out", tmp_path / "scores.parquet")
    ap2("predict", tmp_path / NAMES[1], *out)
    monkeypatch.chdir("photos")
    assert "has 2 images" in ap2("predict", "0.png", *out).stdout
    monkeypatch.chdir(tmp_path)
    Path("0.png").write_bytes(SAMPLES[5])
    assert f"relative to {tmp_path / 'photos'}" in ap2("predict", "0.png", *out).stderr
    Path("done.txt").write_text(NAMES[0])
    assert ap2("select", out[1], "--count", 2, "--exclude", "done.txt").stdout == f"{tmp_path / NAMES[1]}\n"


def test_a_picture_in_another_format_gets_a_row(ap2):
    Image.open(NAMES[0]).save("photos/scan.PGM")
    Path("photos/notes.txt").write_text("no picture")
    assert "1 unreadable" in ap2(*SCORE).stdout
    assert scores().set_index("name")["code"].dropna().to_dict() == {"photos/scan.PGM": "unsupported_format"}


@pytest.mark.parametrize(
    "address", ["abfs://me.blob.core.windows.net/box/a b", "abfs://box@me.dfs.core.windows.net/a b"]
)
def test_both_forms_of_an_address_in_azure(address):
    assert Location(address).path == "box/a b"


def test_an_object_store_is_never_asked_to_rename(ap2, monkeypatch):
    class Blobs(LocalFileSystem):
        type_name, move = "abfs", None

    monkeypatch.setattr("ap2serve.bulk.storage._file_system", lambda root: (Blobs(), str(Path.cwd())))
    ap2("predict", NAMES[0], "--out", "abfs://box/s.csv")
    Path("s.csv.parts/part-1.parquet").touch()  # as an upload that was killed leaves it
    ap2("predict", "photos", "--out", "abfs://box/s.csv")
    assert list(pd.read_csv("s.csv")["name"]) == list(scores("s.csv.parts")["name"]) == NAMES


def test_a_picture_that_was_replaced_is_scored_again(ap2):
    ap2(*SCORE)
    before = scores().set_index("name")["label"]
    assert before[NAMES[7]] != before[NAMES[8]]
    Path(NAMES[7]).write_bytes(SAMPLES[8])
    os.utime(NAMES[7], (0, 0))  # as when an older file is copied over it
    ap2("predict", NAMES[0], "--out", "scores.parquet")
    ap2(*SCORE)
    after = scores().set_index("name")["label"]
    assert list(after.index) == [*NAMES[:7], *NAMES[8:], NAMES[7]]
    assert after[NAMES[7]] == before[NAMES[8]]
    files = sorted(Path("scores.parquet").iterdir())
    ap2(*SCORE)
    assert sorted(Path("scores.parquet").iterdir()) == files
