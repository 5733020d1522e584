"""Plants wrong labels in a folder, and counts those that the manual's recipe finds.

It exits 1 if the recipe's first 30 suspects hold fewer than 10 of the 15 in any trial.
"""

from pathlib import Path

import click
import numpy as np

from ap2zoo.data.sources import open_data
from benchmarks.archive.scoring import WORK, backbone, folder_of, scored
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
        found, text = counted(
            suspects(scored(folder, backbone(), folder.with_name("backbone.parquet"))), wrong
        )
        limits.check(f"Seed {seed}, of {PLANTED} planted labels: {text}", found >= LEAST_FOUND)
    limits.exit()


if __name__ == "__main__":
    main()
