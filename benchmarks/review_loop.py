"""From 100 labelled photos, through three rounds of 100 labels, by the commands that docs/review.md gives.

python -m benchmarks.review_loop FOLDER, of class folders. The true labels are played in as the reviewer's.
"""

import json
import shutil
import subprocess
import tempfile
from itertools import islice
from pathlib import Path

import click
import numpy as np

from ap2serve import Client
from benchmarks.speed.report import print_header, print_row, verdict
from tests.serve.helpers import AP2, eventually, serving

LABELS, MAX_ERROR, TARGET = 100, 0.02, 0.9


def ap2(*words, check=True):
    return subprocess.run([*AP2, *map(str, words)], stdout=subprocess.PIPE, text=True, check=check).stdout


def review(server, traffic, at_least):
    """Sends photos until enough wait, and labels the head of the queue. Gives how many were sent, and audits."""

    def waiting():
        return server.get("/review", params={"limit": LABELS}).json()["items"]

    sent = 0
    while (sent < at_least or len(waiting()) < LABELS) and (photos := list(islice(traffic, 20))):
        sent += len(Client(server.url).predict(photos).predictions)
    for item in (items := waiting()):
        server.client.put(
            f"/review/{item['id']}", json={"label": Path(item["name"]).parent.name}
        ).raise_for_status()
    return sent, len(items), sum(item["reason"] == "audit" for item in items)


def served(server):
    return server.get("/models").json()["models"][0]


@click.command()
@click.argument("folder", type=Path)
@click.option("--traffic", default=300, help="Photos a round, and more if too few of them need a person.")
@click.option("--test", default=600, help="Photos that are set aside to measure the last version.")
@click.option("--rounds", default=3)
@click.option("--seed", default=0)
def main(folder, traffic, test, rounds, seed):
    photos = list(np.random.default_rng(seed).permutation(sorted(folder.glob("*/*.jpg"))))
    testing, first, stream = photos[:test], photos[test : test + LABELS], iter(photos[test + LABELS :])
    with tempfile.TemporaryDirectory() as temporary:
        labelled, store, model = (Path(temporary, name) for name in ("photos", "review.db", "mine"))
        for photo in first:
            (labelled / photo.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, labelled / photo.parent.name)
        ap2("train", "--data", labelled, "--out", model)
        data = "--data", labelled, "--data", store
        with serving("--models", model, "--max-error", MAX_ERROR, "--store", store, threads=None) as server:
            print_header(
                "round", "photos sent", "labels", "audits among them", "lowest max_error", "ap2 compare"
            )
            for number in range(1, rounds + 1):
                counts = review(server, stream, traffic)
                old, new = (
                    model / served(server)["version"],
                    Path(ap2("train", *data, "--out", model).strip()),
                )
                found = json.loads(ap2("compare", old, new, *data, "--format", "json", check=False))
                if found["verdict"] == "worse":
                    shutil.rmtree(new)
                    new = old
                eventually(lambda new=new: served(server)["version"] == new.name, timeout_s=300)
                lowest = served(server)["lowest_max_error"]["ap2"]
                print_row(number, *counts, f"{lowest:.2%}", f"{found['verdict']}, on {found['items']} items")
            answers = Client(server.url).predict(testing).predictions
    wrong = [one.label != Path(one.name).parent.name for one in answers if one.decision == "accept"]
    share = len(wrong) / test
    print(f"\nOf {test} new photos, {share:.1%} are accepted; {TARGET:.0%} is {verdict(share >= TARGET)}.")
    print(f"{sum(wrong)} of those {len(wrong)} are wrong, with a promise of at most {MAX_ERROR:.0%}.")


if __name__ == "__main__":
    main()
