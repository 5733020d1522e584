"""fixtures/archive-v1 is what release 0.2.0 wrote: two pictures and a missing one, and all four in one run."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from ap2serve.bulk.rows import row_schema
from ap2serve.inference.options import Options

FIXTURES = Path(__file__).parents[2] / "fixtures"
OPTIONS = ("--model", FIXTURES / "bundle-v2", "--compare", "mc-3", "--max-error", 0.5)


def as_ray_left_it(folder):
    """Its rows lie aside, one file of them twice, and the last is torn."""
    (aside := folder / "_ray-rows").mkdir()
    (folder / "_ray-checkpoints").mkdir()
    for part in folder.glob("*.parquet"):
        shutil.copy(part, aside / f"again-{part.name}")
        (aside / "torn.parquet").write_bytes(part.read_bytes()[:100])
        part.rename(aside / part.name)


@pytest.mark.parametrize("on_ray", [False, True])
def test_a_released_job_resumes_with_its_seed(ap2, on_ray):
    shutil.rmtree("photos")
    shutil.copytree(FIXTURES / "archive-v1", ".", dirs_exist_ok=True)
    if on_ray:
        as_ray_left_it(Path("half.csv.parts"))
    assert (
        "has 5 images, 2 of them from an earlier run"
        in ap2("predict", "photos", *OPTIONS, "--out", "half.csv").stdout
    )
    found, wanted = pd.read_csv("half.csv"), pd.read_csv("whole.csv")
    assert list(found.dropna(subset="error")["name"]) == ["photos/gone.png"]
    pd.testing.assert_frame_equal(
        found[:-1].drop(columns=["review_reason", "error"]),
        wanted.drop(columns="error"),
        atol=1e-5,
        check_dtype=False,
    )
    assert {tuple(pd.read_parquet(part)) for part in Path("half.csv.parts").glob("*.parquet")} == {
        tuple(row_schema(Options(compare="mc-3")).names)
    }
    assert not list(Path("half.csv.parts").glob("_ray*"))
    assert ap2("select", "half.csv", "--count", 1, "--strategy", "least-confident").stdout == "photos/0.png\n"
