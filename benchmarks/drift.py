"""Novelty and the accuracy estimate on test images, under kinds of damage that calibration never uses.

docs/measurements/ has the figures. Exits with 1 if one has got worse.
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image
from scipy.ndimage import uniform_filter1d

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.inference.runtime import Runtime
from ap2serve.promises.accuracy import estimate_accuracy, traffic_of
from ap2serve.promises.scores import UNFAMILIAR_ABOVE
from ap2serve.tasks import open_bundle
from ap2zoo.data import damage
from ap2zoo.data.images import Images, Pixels
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.scoring import score
from benchmarks.limits import Limits
from benchmarks.ranking import auroc

WINDOW, ALERT_ABOVE = 1000, 0.05
MOST_MEAN_ERROR = {"fashion-mnist": 2, "cifar10": 5}
# What the Mahalanobis distance alone reaches on the damaged images.
MAHALANOBIS_AUROC = {"fashion-mnist": 0.789, "cifar10": 0.655, "mnist": 0.628}
KNOWN = ("airplane", "automobile", "bird", "cat", "deer", "dog")


def jpeg(pixels, quality):
    def saved(planes):
        file = io.BytesIO()
        Image.fromarray(planes.transpose(1, 2, 0).squeeze()).save(file, "JPEG", quality=quality)
        return np.atleast_3d(Image.open(file)).transpose(2, 0, 1)

    return np.stack(list(map(saved, pixels)))


def pixelation(pixels, share):
    small = round(share * pixels.shape[3]), round(share * pixels.shape[2])
    box = Image.Resampling.BOX
    return damage.each_plane(pixels, lambda plane: plane.resize(small, box).resize(plane.size, box))


def impulses(pixels, share):
    draws = np.random.default_rng(1).random(pixels.shape)
    return np.where(draws < share, 255 * (draws < share / 2), pixels).astype(np.uint8)


def occlusion(pixels, share):
    side, covered = round(share * pixels.shape[3]), pixels.copy()
    corners = np.random.default_rng(1).integers(pixels.shape[3] - side + 1, size=(len(pixels), 2))
    for image, (top, left) in zip(covered, corners, strict=True):
        image[:, top : top + side, left : left + side] = 0
    return covered


def motion(pixels, share):
    return damage.as_bytes(uniform_filter1d(pixels.astype(float), round(share * pixels.shape[3])))


def darkness(pixels, factor):
    return damage.exposure(pixels, factor)


UNSEEN = {
    jpeg: (50, 25, 10),
    pixelation: (0.75, 0.6, 0.45),
    impulses: (0.01, 0.03, 0.07),
    occlusion: (0.25, 0.35, 0.5),
    motion: (0.1, 0.17, 0.24),
    darkness: (0.7, 0.5, 0.3),
}
limits = Limits()


def load(model):
    return Runtime(open_bundle(resolve(model)), choose_device("cpu", 1))


def damaged_cases(test, count):
    """Each on images of its own, as far as they go."""
    random = np.random.default_rng(0)
    for kind, levels in UNSEEN.items():
        for level in levels:
            images = test.take(random.permutation(len(test))[:count])
            yield f"{kind.__name__} {level}", Pixels(kind(images.values, level), images.labels)


def estimated(runtime, scores, rows=slice(None)):
    fit, unfamiliar = runtime.manifest.calibration.accuracy_estimate, scores.novelty[rows] > UNFAMILIAR_ABOVE
    return estimate_accuracy(fit, traffic_of(fit, "ap2", scores.probabilities[rows], unfamiliar))


def under_damage(runtime, test, clean):
    """Gives each case's scores."""
    usual, found, cases = np.mean(clean.probabilities.argmax(1) == test.labels), [], []
    for name, images in damaged_cases(test, WINDOW):
        cases.append(scores := score(runtime, images, "ap2"))
        true, (estimate, baseline) = (
            np.mean(scores.probabilities.argmax(1) == images.labels),
            estimated(runtime, scores),
        )
        found.append((true, estimate, scores.probabilities.max(1).mean(), baseline - estimate > ALERT_ABOVE))
        print(f"  {name:16} accuracy {true:.1%}, estimate {estimate:.1%}, baseline {baseline:.1%}")
    true, estimate, confidence, alert = np.array(found).T
    errors, of_confidence = 100 * abs(estimate - true), 100 * abs(confidence - true)
    text = f"mean error {errors.mean():.2f} points, at worst {errors.max():.1f}"
    text += f"; mean confidence is off by {of_confidence.mean():.2f} and {of_confidence.max():.1f}"
    limits.check(text, errors.mean() <= MOST_MEAN_ERROR.get(runtime.manifest.name, np.inf))
    large, small = alert[usual - true >= 0.1], alert[usual - true < 0.03]
    limits.check(
        f"alert on {large.sum():.0f} of {len(large)} drops of 10 points", large.sum() >= 0.9 * len(large)
    )
    print(f"  and on {small.sum():.0f} of {len(small)} drops under 3 points")
    return cases


def on_clean_traffic(runtime, test, clean):
    random, classes = np.random.default_rng(0), len(runtime.manifest.classes)
    mixes = {
        "the usual mix": np.ones((300, classes)),
        "random mixes": random.dirichlet(np.ones(classes), 300),
        "one class alone": np.eye(classes),
    }
    for name, shares in mixes.items():
        drops, errors = [], []
        for chances in shares[:, test.labels]:
            rows = random.choice(len(test), WINDOW, p=chances / chances.sum())
            estimate, baseline = estimated(runtime, clean, rows)
            drops.append(baseline - estimate)
            errors.append(
                100 * abs(estimate - np.mean(clean.probabilities[rows].argmax(1) == test.labels[rows]))
            )
        alerts = np.sum(np.array(drops) > ALERT_ABOVE)
        limits.check(
            f"{name}: {alerts} alerts in {len(drops)} windows, mean error {np.mean(errors):.2f}", not alerts
        )


def novelty(runtime, test, clean, cases):
    """Under damage, and between the methods."""
    found = np.mean([auroc(clean.novelty, scores.novelty) for scores in cases])
    least = MAHALANOBIS_AUROC[runtime.manifest.name]
    limits.check(f"mean AUROC on damaged images {found:.3f}, which must reach {least}", found >= least)
    both = np.stack([score(runtime, test, "ap1").novelty, clean.novelty])
    flags = both > UNFAMILIAR_ABOVE
    print(
        f"  ap1 flags {flags[0].mean():.2%} and ap2 {flags[1].mean():.2%}; they disagree on "
        f"{np.mean(flags[0] != flags[1]):.2%}, and their novelty differs by {abs(np.diff(both, axis=0)).mean():.3f}"
    )
    if runtime.manifest.name == "mnist":
        dark = Pixels(255 - test.values, None)
        for method in ("ap1", "ap2"):
            flagged = np.mean(score(runtime, dark, method).novelty > UNFAMILIAR_ABOVE)
            limits.check(f"{method} flags {flagged:.2%} of dark digits on white", flagged >= 0.99)


@click.group(help=__doc__, result_callback=lambda _: limits.exit())
def main():
    sys.stdout.reconfigure(line_buffering=True)


@main.command()
@click.argument("model")
@click.argument("data")
def zoo(model, data):
    """A zoo model's highest version, on the test split of its data."""
    runtime = load(model)
    test = open_data(data).test.load(runtime.manifest.preprocessing, runtime.manifest.classes)
    clean = score(runtime, test, "ap2")
    cases = under_damage(runtime, test, clean)
    on_clean_traffic(runtime, test, clean)
    novelty(runtime, test, clean, cases)


@main.command()
@click.argument("cifar10", type=click.Path(exists=True, path_type=Path))
@click.option("--arch", default="timm/resnet18.a1_in1k")
def backbone(cifar10, arch):
    """A head on a pretrained backbone, for six of CIFAR-10's classes. CIFAR10 has class folders in train and test."""
    with tempfile.TemporaryDirectory() as folder:
        for name in KNOWN:
            Path(folder, "data", name).mkdir(parents=True)
            for file in sorted((cifar10 / "train" / name).iterdir())[-300:]:
                Path(folder, "data", name, file.name).symlink_to(file.resolve())
        words = ["--data", f"{folder}/data", "--out", f"{folder}/model", "--arch", arch, "--tune", "head"]
        words += ["--size", "96", "--validation-share", "0.5", "--no-input-noise", "--effort", "0.3"]
        subprocess.run([sys.executable, "-m", "ap2serve", "train", *words, "--threads", "1"], check=True)
        runtime = load(f"{folder}/model")
    manifest, photos = runtime.manifest, open_data(cifar10).test
    photos = photos.take(np.random.default_rng(0).permutation(len(photos))[:2000])
    is_known = np.isin(photos.labels, KNOWN)
    known = photos.take(np.flatnonzero(is_known)).load(manifest.preprocessing, manifest.classes)
    new = Images(photos.take(np.flatnonzero(~is_known)).sources, None).load(manifest.preprocessing, [])
    spoiled = Pixels(np.concatenate([images.values for _, images in damaged_cases(known, 50)]), None)
    familiar = score(runtime, known, "ap2")
    for name, images in (("new classes", new), ("damaged images", spoiled)):
        strange = score(runtime, images, "ap2")
        by_novelty = auroc(familiar.novelty, strange.novelty)
        by_confidence = auroc(-familiar.probabilities.max(1), -strange.probabilities.max(1))
        text = f"{name}: AUROC {by_novelty:.3f}, and {by_confidence:.3f} by confidence alone"
        limits.check(text, by_novelty > by_confidence)


if __name__ == "__main__":
    main()
