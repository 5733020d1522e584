"""Checks `max_error` and prediction sets on related photos and rare classes. Exits with 1 if a promise fails.

Each draw takes some of the true items, and gives their photos to the product's own grouping, splitting and
certifying. A logistic regression on frozen features stands in for training. The other items judge the promises.
FOLDER holds flowers/, tiles/ and tiles.csv. It needs timm.
The figures are in docs/measurements/promises.md.
"""

import csv
import io
import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.promises.conformal import class_scores, threshold
from ap2zoo.calibration.decisions import Outcomes, certify
from ap2zoo.calibration.parts import divide
from ap2zoo.data.images import Pixels
from ap2zoo.data.items import with_items
from ap2zoo.training.preparation import split_for_training
from ap2zoo.training.recipe import Recipe
from benchmarks.limits import Limits

COVERAGE, RATES = 0.95, (0.05, 0.1, 0.15, 0.2, 0.3, 0.4)
CACHE = Path("build/promises")


class World(NamedTuple):
    """`photos.files` number the rows of the others."""

    photos: Pixels
    features: np.ndarray
    truth: np.ndarray  # each photo's real item


def draw(world, items, share, seed):
    """For each rate, the share accepted and whether it is clearly broken; and the sets' coverage."""
    random, labels = np.random.default_rng(seed), world.photos.labels
    given = np.isin(world.truth, random.choice(np.unique(world.truth), items, replace=False))
    photos = world.photos.take(np.flatnonzero(given))
    classes = np.arange(labels.max() + 1)
    # The product asks for a class of one item to be left out. Its fresh photos still count, as errors.
    counts = np.bincount(labels[given][np.unique(world.truth[given], return_index=True)[1]])
    photos = photos.take(np.flatnonzero(counts[photos.labels] > 1))
    training, validation = split_for_training(
        photos, list(map(str, classes)), Recipe(validation_share=share, seed=seed)
    )
    head = LogisticRegression(C=0.03, tol=0.003).fit(world.features[training.files], training.labels)
    probabilities = np.zeros((len(labels), len(classes)), np.float32)
    probabilities[:, head.classes_] = head.predict_proba(world.features)
    doubts, wrong = 1 - probabilities.max(1), probabilities.argmax(1) != labels
    scores = class_scores(probabilities)[np.arange(len(labels)), labels]
    fitting, held_out = (part.files for part in divide(validation, seed)[:2])
    rule = certify(
        *(Outcomes({"confidence": doubts[r]}, wrong[r], np.ones(len(r), bool)) for r in (fitting, held_out))
    )
    shuffled = random.permutation(np.flatnonzero(~given))
    fresh = shuffled[np.unique(world.truth[shuffled], return_index=True)[1]]  # a photo of each other item
    found = []
    for rate in RATES:
        accepted = fresh[doubts[fresh] <= (rule.threshold(rate) or -1)]
        found.append(
            (len(accepted) / len(fresh), binom.sf(wrong[accepted].sum() - 1, len(accepted), rate) < 0.05)
        )
    limit = threshold(np.sort(scores[held_out]).tolist(), COVERAGE)
    return found, np.nan if limit is None else np.mean(scores[fresh] <= limit)


def altered(picture, random):
    """Slightly cropped, resized, perhaps mirrored, in another exposure and saved again."""
    left, top, right, bottom = random.uniform(0, 0.08, 4) * [*picture.size, *picture.size]
    picture = picture.crop((left, top, picture.width - right, picture.height - bottom))
    picture = ImageOps.scale(picture, random.uniform(0.6, 1))
    picture = ImageOps.mirror(picture) if random.random() < 0.5 else picture
    file = io.BytesIO()
    ImageEnhance.Brightness(picture).enhance(random.uniform(0.6, 1.4)).save(file, "jpeg", quality=60)
    return Image.open(file)


def world_of(name, pictures, labels, truth, side):
    """With ResNet-18's features, which are kept between runs."""
    seen = Preprocessing(input_shape=(3, side, side), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    path = CACHE / f"{name}.npz"
    if not path.exists():
        import timm

        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
        pixels = Pixels(np.stack([seen.pixels(picture.convert("RGB")) for picture in pictures]), None)
        with torch.inference_mode():
            features = torch.cat([model(torch.from_numpy(batch)) for batch in pixels.inputs(seen)]).numpy()
        CACHE.mkdir(parents=True, exist_ok=True)
        # The search for copies looks at no more than this.
        small = [
            Image.fromarray(p.transpose(1, 2, 0)).convert("L").resize((48, 48), Image.BILINEAR)
            for p in pixels.values
        ]
        np.savez(
            path,
            pixels=np.stack(small)[:, None],
            features=(features - features.mean(0)) / features.std(0).clip(1e-3),
        )
    with np.load(path) as kept:
        codes = np.unique(labels, return_inverse=True)[1]
        return World(Pixels(kept["pixels"], codes, np.arange(len(codes))), kept["features"], np.array(truth))


def long_tail(common=3000, rare=40):
    """Made up: five classes with four fifths of the items, and many rare ones that a head cannot learn as well."""
    random = np.random.default_rng(0)
    labels = np.r_[np.arange(common) % 5, 5 + np.arange(common // 4) % rare]
    features = 0.8 * random.normal(size=(5 + rare, 16))[labels] + 0.5 * random.normal(size=(len(labels), 16))
    pictures, rows = (
        random.integers(256, size=(len(labels), 1, 12, 12), dtype=np.uint8),
        np.arange(len(labels)),
    )
    return World(Pixels(pictures, labels, rows), features, rows)


def scenarios(folder):
    """Each with its name, how many items a draw takes, and their share for validation."""
    with (folder / "tiles.csv").open() as file:
        rows = list(csv.DictReader(file))
    pictures = (Image.open(folder / row["path"]) for row in rows)
    tiles = world_of("tiles", pictures, *([row[key] for row in rows] for key in ("label", "tile")), 160)
    yield "tiles", tiles, 165, 0.5
    yield "tiles, groups declared", tiles._replace(photos=replace(tiles.photos, groups=tiles.truth)), 165, 0.5
    files, random = sorted((folder / "flowers").glob("*/*.jpg"))[::5], np.random.default_rng(0)
    pictures = (altered(Image.open(file).convert("RGB"), random) for file in files for _ in range(10))
    labels = np.repeat([file.parent.name for file in files], 10)
    flowers = world_of("flowers", pictures, labels, np.arange(len(labels)) // 10, 112)
    for copies in (1, 3, 10):
        rows = np.flatnonzero(np.arange(len(labels)) % 10 < copies)
        photos = replace(flowers.photos.take(rows), files=np.arange(len(rows)))
        yield (
            f"flowers, {copies} of each",
            World(photos, flowers.features[rows], flowers.truth[rows]),
            240,
            0.5,
        )
    yield "long tail", long_tail(), 1200, 0.2


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--draws", default=200)
def main(folder, draws):
    logging.disable(logging.INFO)
    limits = Limits()
    for name, world, items, share in scenarios(folder):
        photos = with_items(world.photos)  # once for all draws
        print(
            f"{name}: {len(photos)} photos of {len(set(world.truth))} items; found {len(set(photos.items))}"
        )
        found, covered = zip(
            *(draw(world._replace(photos=photos), items, share, seed) for seed in range(draws)), strict=True
        )
        for rate, (accepted, broken) in zip(RATES, np.transpose(found, (1, 2, 0)), strict=True):
            text = (
                f"max_error {rate}: {accepted.mean():.0%} accepted; broken in {broken.sum():.0f} of {draws}"
            )
            limits.check(text, broken.mean() <= 0.08)
        margin = 2 * np.std(covered) / np.sqrt(draws)
        limits.check(
            f"sets cover {np.mean(covered):.1%} ± {margin:.1%}", np.mean(covered) + margin >= COVERAGE
        )
    limits.exit()


if __name__ == "__main__":
    main()
