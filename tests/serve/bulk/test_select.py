import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ap2serve import Ap2Error, Predictor
from ap2serve.bulk import selection
from tests.serve.decisive import RELEASED
from tests.serve.helpers import SAMPLES

SELECT = ("select", "scores.parquet", "--count")
TAGS = Path(__file__).parents[2] / "fixtures/multilabel-v2"


def score(ap2, *options):
    ap2("predict", "photos", "--out", "scores.parquet", *options)
    return pd.read_parquet("scores.parquet").dropna(subset="entropy")


def test_an_embedding_is_what_the_last_layer_gets():
    predictor = Predictor.load(threads=1)
    pictures = np.random.default_rng(0).integers(256, size=(400, 28, 28, 3), dtype=np.uint8)
    plain = predictor.predict(pictures, method="ap1", embedding=True).predictions
    features, logits = np.array([[*p.embedding, 1] for p in plain]), np.array([p.logit_means for p in plain])
    assert features.shape[1] < 300  # or any features would fit
    np.testing.assert_allclose(features @ np.linalg.lstsq(features, logits)[0], logits, atol=1e-3)
    for method in ("ap2", "mc-2"):
        (found,) = predictor.predict(pictures[0], method=method, embedding=True).predictions
        np.testing.assert_allclose(found.embedding, plain[0].embedding, atol=1e-4)
    with pytest.raises(Ap2Error, match="gives no embedding"):
        Predictor.load(RELEASED, threads=1).predict(SAMPLES[0], embedding=True)


@pytest.mark.parametrize("largest", [1000, 2])
def test_a_diverse_choice_takes_one_of_each_uncertain_group(monkeypatch, largest):
    """The least confident four are all of the first group. The fifth group is certain."""
    monkeypatch.setattr(selection, "_LARGEST_CLUSTERING", largest)
    groups = np.repeat(range(5), 3)
    points = np.eye(5)[groups] + np.random.default_rng(0).normal(0, 0.01, (15, 5))
    doubt = np.array([0.9, 0.8, 0.7, 0.6, 0])[groups]
    assert list(groups[selection.choose("diverse", doubt, points.__getitem__, 4, 0)]) == [0, 1, 2, 3]


@pytest.mark.parametrize("flags", [["--embedding", "--top-k", 2], []])
def test_copies_of_one_picture_are_not_chosen_together(ap2, flags):
    doubtful = Path(score(ap2, *flags).sort_values("confidence")["name"].iloc[0])
    for copy in "abc":
        Path(f"photos/{copy}.png").write_bytes(doubtful.read_bytes())
    score(ap2, *flags)
    for options, different in (((), 3), (("--strategy", "least-confident"), 1)):
        chosen = ap2(*SELECT, 3, *options).stdout.splitlines()
        assert (len(chosen), len({Path(name).read_bytes() for name in chosen})) == (3, different)


def test_the_least_confident_are_ranked_and_can_be_passed_over(ap2):
    Path("photos/broken.png").write_bytes(b"")
    ranking = list(score(ap2, "--top-k", 3).sort_values("confidence")["name"])
    assert "--top-k has left too little" in ap2(*SELECT, 3).stderr
    plain = ("--strategy", "least-confident")
    assert ap2(*SELECT, 3, *plain).stdout.splitlines() == ranking[:3]
    Path("done.txt").write_text("".join(f"{Path(name).absolute()}\n" for name in ranking[:3]))
    result = ap2(*SELECT, 20, *plain, "--exclude", "done.txt")
    assert (result.stdout.splitlines(), "Only 7 images" in result.stderr) == (ranking[3:], True)
    Path("done.txt").write_text("\n".join(ranking))
    assert ap2(*SELECT, 1, *plain, "--exclude", "done.txt", "--format", "label-studio").stdout == "[]\n"
    draws = [ap2(*SELECT, 5, "--strategy", "random", "--seed", seed).stdout for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("model", ["fashion-mnist", TAGS])
def test_label_studios_tasks_carry_the_predictions(ap2, model):
    Path("photos/0.png").rename("photos/a b&c.png")
    rows = score(ap2, "--embedding", "--model", model).set_index("name")
    tasks = json.loads(ap2(*SELECT, 10, "--format", "label-studio").stdout)
    (task,) = (task for task in tasks if task["data"]["image"] == "/data/local-files/?d=photos/a%20b%26c.png")
    row = rows.loc["photos/a b&c.png"]
    chosen = [name for result in task["predictions"][0]["result"] for name in result["value"]["choices"]]
    assert chosen == (list(row["labels"]) if model == TAGS else [row["label"]])


def test_only_a_jobs_output_is_chosen_from(ap2):
    assert "is no output of `ap2 predict --out`" in ap2("select", "photos", "--count", 1).stderr
