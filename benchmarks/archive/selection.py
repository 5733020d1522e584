"""Compares the strategies of `ap2 select` by the accuracy of a head that is retrained on what they choose.

It exits 1 if another strategy beats the default on average. Only training splits are used.
"""

from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from tabulate import tabulate

from ap2serve.bulk.selection import STRATEGIES, choose, doubts
from ap2zoo.data.sources import open_data
from benchmarks.archive.scoring import WORK, backbone, folder_of, scored

IMAGES, HELD_OUT = 6000, 2000
START, COUNT, ROUNDS = 50, 50, 6
BY_LOGITS = "diverse by logits"  # for scores that have no embeddings
COMPARED = (*STRATEGIES, BY_LOGITS)


def embedded(source, model, name):
    images = open_data(source).main
    chosen = np.random.default_rng(0).permutation(len(images))[:IMAGES]
    folder = folder_of(images, chosen, [images.labels[index] for index in chosen], WORK / name)
    rows = pd.read_parquet(scored(folder, model, WORK / f"{name}.parquet"), columns=["name", "embedding"])
    points = np.stack(rows["embedding"])
    return points / points.std(), pd.factorize(rows["name"].map(lambda name: Path(name).parent.name))[0]


def even(points, labels, random):
    return points, labels


def lopsided(points, labels, random):
    """Five classes keep a tenth of their images."""
    kept = ~np.isin(labels, random.permutation(10)[:5]) | (random.random(len(labels)) < 0.1)
    return points[kept], labels[kept]


def repetitive(points, labels, random):
    """Each image comes five times, with a little noise on its embedding, as frames of a video do."""
    rows = np.repeat(np.arange(len(labels) // 5), 5)
    return points[rows] + random.normal(0, 0.05, points[rows].shape).astype(points.dtype), labels[rows]


def curve(strategy, pool, held_out, seed):
    """The accuracy after each round. Every strategy starts from the same random images."""
    (points, labels), accuracies = pool, []
    labelled = np.random.default_rng(seed).permutation(len(labels))[:START]
    head = LogisticRegression(C=0.1, max_iter=1000, tol=1e-3).fit(points[labelled], labels[labelled])
    for _ in range(ROUNDS):
        rest = np.setdiff1d(np.arange(len(labels)), labelled)
        doubt = doubts(head.predict_proba(points[rest]), strategy)
        seen = head.decision_function(points[rest]) if strategy == BY_LOGITS else points[rest]
        labelled = np.append(labelled, rest[choose(strategy, doubt, seen.__getitem__, COUNT, seed)])
        accuracies.append(head.fit(points[labelled], labels[labelled]).score(*held_out))
    return accuracies


def trial(points, labels, kind, seed):
    """Each strategy's accuracy in per cent, averaged over the rounds."""
    random = np.random.default_rng(seed)
    held_out, rest = np.split(random.permutation(len(labels)), [HELD_OUT])
    pool = kind(points[rest], labels[rest], random)
    return [100 * np.mean(curve(name, pool, (points[held_out], labels[held_out]), seed)) for name in COMPARED]


def summary(trials):
    """The means, and the default's lead over each other strategy with its standard error."""
    leads = (trials[:, :1] - trials[:, 1:]).T
    errors = leads.std(1, ddof=1) / len(trials) ** 0.5
    return [*trials.mean(0), *map("{:+.1f} ± {:.1f}".format, leads.mean(1), errors)]


@click.command(help=__doc__)
@click.option("--cifar10", default="cifar10", help="The set, or a folder with a copy of it.")
@click.option("--seeds", default=10)
def main(cifar10, seeds):
    sets = {
        "CIFAR-10, by ResNet-18": embedded(cifar10, backbone(), "cifar10"),
        "Fashion-MNIST, by the cifar10 model": embedded("fashion-mnist", "cifar10", "fashion-mnist"),
    }
    found = {
        (name, kind.__name__): np.array([trial(*data, kind, seed) for seed in range(seeds)])
        for name, data in sets.items()
        for kind in (even, lopsided, repetitive)
    }
    overall = np.mean(list(found.values()), 0)
    lines = [[*key, *summary(trials)] for key, trials in (found | {("all", ""): overall}).items()]
    headings = ["images", "pool", *COMPARED, *(f"lead over {name}" for name in COMPARED[1:])]
    print(tabulate(lines, headings, "github", floatfmt=".1f"))
    if winner := overall.mean(0)[: len(STRATEGIES)].argmax():
        raise click.ClickException(f"{STRATEGIES[winner]} beats the default.")


if __name__ == "__main__":
    main()
