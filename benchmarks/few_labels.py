"""Checks the promises of `ap2 train`'s default with few labels, beside scikit-learn and MAPIE.

Each draw takes some of the true items, and gives their features to the product's own folds, heads, temperature and
rules. The other items judge the promises. Answers are those of ap1, and every item counts as familiar.
It exits with 1 if a promise fails.
FOLDER holds flowers/, tiles/, tiles.csv and cifar10/test/. The figures are in docs/measurements/promises.md.
"""

import csv
import logging
import warnings
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch
from mapie.risk_control import BinaryClassificationController
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import GroupKFold
from torch import nn

from ap2serve.promises.binomial import RISK
from ap2serve.promises.conformal import class_scores, threshold
from ap2serve.promises.misses import MissRule, miss_limit
from ap2serve.promises.scores import Scores
from ap2zoo.calibration.decisions import Outcomes, certify
from ap2zoo.calibration.folds import features_of, unseen_logits, with_folds, without_leaks
from ap2zoo.calibration.parts import divide
from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.data.fingerprints import fingerprints, relatives
from ap2zoo.data.images import Images, Pixels
from ap2zoo.data.items import with_items
from ap2zoo.frontends.huggingface import DEFAULT_BACKBONE
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_plain
from ap2zoo.lowering.stem import Stem
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import backbones
from ap2zoo.training.cross_fitting import trained_heads
from ap2zoo.training.recipe import Recipe
from benchmarks.limits import Limits
from benchmarks.promises import CACHE, COVERAGE, World, long_tail

MAX_ERRORS, MAX_MISSES = (0.02, 0.05, 0.1, 0.2), (0.1, 0.2, 0.3)
RULES = [("max_error", rate) for rate in MAX_ERRORS] + [("max_miss", rate) for rate in MAX_MISSES]
POOLS = {"flowers": ("flowers", 1800), "cifar10": ("cifar10/test", 1400)}  # the folder, and how many of it
ITEMS = {"flowers": (100, 300, 1000), "cifar10": (100, 300, 1000), "tiles": (55, 120, 182)}


def world_of(name, folder):
    """With the default backbone's features, and the pairs of related photos. Both are kept between runs."""
    if name == "tiles":
        with (folder / "tiles.csv").open() as file:
            rows = sorted((row["path"], row["tile"]) for row in csv.DictReader(file))
        files, truth = [folder / path for path, _ in rows], np.array([tile for _, tile in rows])
    else:
        files = sorted((folder / POOLS[name][0]).glob("*/*.jpg"))
        files = [files[row] for row in np.random.default_rng(0).permutation(len(files))[: POOLS[name][1]]]
        truth = np.arange(len(files))
    names = [file.parent.name for file in files]
    if not (path := CACHE / f"{name}-default.npz").exists():
        recipe = Recipe.chosen(DEFAULT_BACKBONE, len(files), tune="head")
        network, preprocessing = backbones.pretrained(recipe, len(set(names)))
        photos = with_items(Images(files, None).load(preprocessing, ()))
        CACHE.mkdir(parents=True, exist_ok=True)
        features = features_of(network, Stem(network), preprocessing, photos)
        links = relatives(photos.values, fingerprints(photos.values))
        np.savez(path, features=features, items=photos.items, links=links)
    with np.load(path) as kept:
        labels, rows = np.unique(names, return_inverse=True)[1], np.arange(len(files))
        photos = Pixels(np.zeros((len(files), 0), np.uint8), labels, rows, items=kept["items"])
        return World(photos, kept["features"], truth), kept["links"]


def rare_classes():
    photos, features, truth = long_tail()
    return World(replace(photos, items=truth), features.astype(np.float32), truth)


def scores_of(logits):
    probabilities = logits.softmax(1).numpy()
    return Scores(probabilities, logits.numpy(), np.zeros(len(logits)), novelty=np.zeros(len(logits)))


def ours(world, links, given, fresh, untrained, seed, exported=False):
    """Each rule's accepted images, the probabilities, and the sets' coverage. The first class has the `max_miss`.

    If `exported`, `untrained` is a trained model, which the given items only calibrate.
    """
    features = torch.from_numpy(world.features)
    data = with_folds(world.photos.take(given), features[given], seed)
    data = without_leaks(data, np.searchsorted(given, links[np.isin(links, given).all(1)]))
    trials = divide(data, seed, may_cross_fit=True).held_out
    if exported:
        final = untrained
        unseen = run_plain(final, {INPUT: features[trials.files]})[final.output.name]
    else:
        *heads, final = trained_heads(untrained, features[given], data, SOFTMAX)
        unseen = unseen_logits(heads, features[trials.files], torch.from_numpy(trials.folds)).mean
    temperature = fit_temperature([(unseen[..., None], torch.from_numpy(trials.labels))], SOFTMAX)
    tried = scores_of(unseen / temperature)
    new = scores_of(run_plain(final, {INPUT: features[fresh]})[final.output.name] / temperature)
    rule = certify(None, Outcomes.of(tried, trials.labels))
    conformal = class_scores(tried.probabilities)[np.arange(len(trials)), trials.labels]
    limits = (miss_limit(np.sort(conformal[trials.labels == 0]), rate, RISK) for rate in MAX_MISSES)
    accepted = [rule.accepts(new, rate) for rate in MAX_ERRORS]
    accepted += [np.zeros(len(fresh), bool) if x is None else MissRule({0: x}).accepts(new) for x in limits]
    own = class_scores(new.probabilities)[np.arange(len(fresh)), world.photos.labels[fresh]]
    return accepted, new.probabilities, np.mean(own <= threshold(np.sort(conformal).tolist(), COVERAGE))


def theirs(world, given, fresh, seed):
    """Half of the items train and half certify. For the NLL all train, with the default C and with a searched one."""
    x, labels, truth = world.features, world.photos.labels, world.truth
    shuffled = np.random.default_rng(seed).permutation(given)
    trials = shuffled[np.sort(np.unique(truth[shuffled], return_index=True)[1])][::2]
    training = given[~np.isin(truth[given], truth[trials])]

    def probabilities(model, rows):
        found = np.zeros((len(x), labels.max() + 1))
        model.fit(x[rows], labels[rows])
        found[:, model.classes_] = model.predict_proba(x)
        return found

    def flagged(chances, events, measure, rate):
        controller = BinaryClassificationController(lambda p: np.c_[1 - p, p], measure, 1 - rate, 1 - RISK)
        limit = controller.calibrate(chances[trials], events[trials].astype(int)).best_predict_param
        return None if limit is None else chances[fresh] >= limit

    half, nothing = probabilities(LogisticRegression(), training), np.zeros(len(fresh), bool)
    sure = (flagged(half.max(1), half.argmax(1) == labels, "precision", rate) for rate in MAX_ERRORS)
    suspect = (flagged(half[:, 0], labels == 0, "recall", rate) for rate in MAX_MISSES)
    accepted = [nothing if flags is None else flags for flags in sure]
    accepted += [nothing if flags is None else ~flags for flags in suspect]
    folds = list(GroupKFold(3).split(given, groups=truth[given]))
    searched = LogisticRegressionCV(Cs=np.logspace(-3, 1, 5), cv=folds, scoring="neg_log_loss")
    return accepted, half[fresh], [probabilities(m, given)[fresh] for m in (LogisticRegression(), searched)]


def judged(accepted, probabilities, labels):
    """For each rule: the share that it automates, whether its rate is exceeded, and whether beyond chance."""
    said, found = probabilities.argmax(1), []
    for (name, rate), taken in zip(RULES, accepted, strict=True):
        if name == "max_error":
            faults, trials = (taken & (said != labels)).sum(), taken.sum()
        else:
            taken = taken & (said != 0)  # passed under another label
            faults, trials = (taken & (labels == 0)).sum(), (labels == 0).sum()
        found.append((taken.mean(), faults > rate * trials, binom.sf(faults - 1, trials, rate) < 0.05))
    return found


def nll(probabilities, labels):
    return -np.log(probabilities[np.arange(len(labels)), labels].clip(1e-12)).mean()


def measure(world, links, items, draws, peer_draws, limits, exported=None):
    classes, own, peers, covered, nlls = world.photos.labels.max() + 1, [], [], [], []
    size = world.features.shape[1]
    head = trace(nn.Sequential(nn.Dropout(Recipe().dropout), nn.Linear(size, classes)), (size,))
    pool = np.arange(exported or 0, len(world.truth))
    if exported:
        rows = np.arange(exported)
        (head,) = trained_heads(
            head, torch.from_numpy(world.features[rows]), world.photos.take(rows), SOFTMAX
        )
    for seed in range(draws):
        random = np.random.default_rng(seed)
        drawn = np.isin(world.truth[pool], random.choice(np.unique(world.truth[pool]), items, replace=False))
        given, others = pool[drawn], random.permutation(pool[~drawn])
        fresh = others[np.unique(world.truth[others], return_index=True)[1]]  # a photo of each other item
        labels = world.photos.labels[fresh]
        accepted, probabilities, coverage = ours(world, links, given, fresh, head, seed, bool(exported))
        own.append(judged(accepted, probabilities, labels))
        covered.append(coverage)
        if seed < peer_draws:
            accepted, half, whole = theirs(world, given, fresh, seed)
            peers.append(judged(accepted, half, labels))
            nlls.append([nll(found, labels) for found in (probabilities, *whole)])
    for at, (name, rate) in enumerate(RULES):
        shares, over, broken = np.array(own)[:, at].T
        text = f"{name} {rate}: median {np.median(shares):.0%}, mean {shares.mean():.0%}"
        if peers:
            text += f" (first draws {shares[:peer_draws].mean():.0%}, MAPIE {np.array(peers)[:, at, 0].mean():.0%})"
        text += f"; over the rate in {over.sum():.0f} and beyond chance in {broken.sum():.0f} of {draws}"
        limits.check(text, broken.mean() <= 0.08)
    margin = 2 * np.std(covered) / np.sqrt(draws)
    limits.check(f"sets cover {np.mean(covered):.1%} ± {margin:.1%}", np.mean(covered) + margin >= COVERAGE)
    if nlls:
        mine, plain, searched = np.mean(nlls, 0)
        limits.check(
            f"NLL {mine:.3f}; scikit-learn {plain:.3f}, and with a search {searched:.3f}", mine <= plain
        )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--sets", multiple=True, default=tuple(ITEMS), type=click.Choice(tuple(ITEMS)))
@click.option("--draws", default=200)
@click.option("--peer-draws", default=10, help="The first so many also go to scikit-learn and MAPIE.")
def main(folder, sets, draws, peer_draws):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")  # MAPIE warns of each rate that it cannot certify
    limits = Limits()
    for name in sets:
        world, links = world_of(name, folder)
        for items in ITEMS[name]:
            print(f"{name}: {items} of {len(set(world.truth))} items")
            measure(world, links, items, draws, peer_draws, limits)
        if name == "tiles":
            print("tiles: 120 items, declared")
            tiles = np.unique(world.truth, return_inverse=True)[1]
            photos = replace(world.photos, groups=world.truth, items=tiles)
            measure(world._replace(photos=photos), links[:0], 120, draws, 0, limits)
        else:
            print(f"{name}: 300 items calibrate a model that 300 others trained")
            measure(world, links, 300, draws, 0, limits, exported=300)
    print("long tail: 600 items")
    measure(rare_classes(), np.zeros((0, 2), int), 600, draws, 0, limits)
    limits.exit()


if __name__ == "__main__":
    main()
