"""Plants wrong labels in a folder, fine-tunes on it, and counts those that the manual's recipe finds.

It exits 1 if the recipe's first 30 suspects hold fewer than 10 of the 15 in any trial.
"""

from pathlib import Path

import click
import numpy as np
import pandas as pd

from ap2zoo.data.sources import open_data
from benchmarks.archive.scoring import BACKBONE, WORK, ap2, backbone, folder_of, scored
from benchmarks.limits import Limits
from tests.docs.label_recipe import suspects

IMAGES, PLANTED, LOOKED_AT, LEAST_FOUND = 600, 15, 30, 10


def planted(images, seed):
    """A folder of class folders, and the numbers of the pictures that lie in a wrong one."""
    random, classes = np.random.default_rng(seed), sorted(set(images.labels))
    chosen = random.permutation(len(images))[:IMAGES]
    labels = [images.labels[index] for index in chosen]
    labels[:PLANTED] = [random.choice([c for c in classes if c != true]) for true in labels[:PLANTED]]
    return folder_of(images, chosen, labels, WORK / f"planted-{seed}/photos"), set(chosen[:PLANTED])


def disagreements(scores):
    """Where the model's label is not the folder's, surest first."""
    rows = pd.read_parquet(scores).sort_values("confidence", ascending=False)
    return [
        name
        for name, label in zip(rows["name"], rows["label"], strict=True)
        if Path(name).parent.name != label
    ]


def counted(names, wrong):
    hits = [int(Path(name).stem) in wrong for name in names]
    return sum(
        hits[:LOOKED_AT]
    ), f"{sum(hits[:LOOKED_AT])} in the first {LOOKED_AT}, {sum(hits)} in all {len(hits)}"


@click.command(help=__doc__)
@click.option("--cifar10", default="cifar10", help="The set, or a folder with a copy of it.")
@click.option("--seed", "seeds", multiple=True, default=(0, 1, 2), help="Repeatable.")
def main(cifar10, seeds):
    images, limits = open_data(cifar10).main, Limits()
    for seed in seeds:
        folder, wrong = planted(images, seed)
        if not (model := folder.with_name("model")).joinpath("1").exists():
            recipe = ["--arch", BACKBONE, "--size", 64, "--epochs", 4, "--effort", 0.05]
            ap2("train", "--data", folder, *recipe, "--out", model)
        own = scored(folder, model, folder.with_name("own.parquet"))
        print(f"Seed {seed}, of {PLANTED} planted labels:")
        print(f"         The model's disagreements: {counted(disagreements(own), wrong)[1]}")
        print(f"         The recipe on its embeddings: {counted(suspects(own), wrong)[1]}")
        found, text = counted(
            suspects(scored(folder, backbone(), folder.with_name("backbone.parquet"))), wrong
        )
        limits.check(f"The recipe on the backbone's embeddings: {text}", found >= LEAST_FOUND)
    limits.exit()


if __name__ == "__main__":
    main()
