"""Two versions of a model on the same items, by answers that neither was trained for."""

import logging
import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats
from ap2zoo.data.fingerprints import Fingerprints, fingerprints
from ap2zoo.data.images import Images, Pixels
from ap2zoo.data.items import one_of_each, trained_rows, with_items
from ap2zoo.evaluation.intervals import Z_95
from ap2zoo.evaluation.metrics import Judged
from ap2zoo.evaluation.scoring import ImageRuntime, score

log = logging.getLogger(__name__)

LEAST_ITEMS = 30
_NEGLIGIBLE_BRIER = 0.005  # pairing would make even the slightest change of temperature clear

Verdict = Literal["better", "worse", "no clear difference", "too few"]


class Version(NamedTuple):
    runtime: ImageRuntime
    trained_on: Fingerprints | None
    out_of_fold: tuple[Fingerprints, Floats] | None


class Difference(NamedTuple):
    old: float
    new: float
    low: float  # of the new less the old, at 95%
    high: float


def paired(old: Version, new: Version, images: Images) -> tuple[int, dict[str, Difference]]:
    """How many items both could answer, and the differences on one photo of each."""
    fewer, classes = sorted((one.runtime.manifest.classes for one in (old, new)), key=len)
    if not set(fewer) <= set(classes):
        raise DataError("Each version has classes that the other lacks, so their answers cannot be compared.")
    labels = images.encoded(classes)
    (before, _), (after, pixels) = (_answers(one, images, classes) for one in (old, new))
    known = np.isfinite((before + after).sum(1)[np.asarray(pixels.files)])
    rows = np.asarray(one_of_each(pixels.take(np.flatnonzero(known))).files)
    if len(rows) < 2:
        return len(rows), {}
    was, now = (Judged(probabilities[rows], labels[rows]) for probabilities in (before, after))
    brier = of_means(was.squared_errors, now.squared_errors)
    return len(rows), {"accuracy": of_shares(was.right, now.right), "brier": brier}


def _answers(version: Version, images: Images, classes: list[str]) -> tuple[Floats, Pixels]:
    """Each image's probabilities, or NaN where there is no honest answer. The pixels' `files` are their rows."""
    manifest = version.runtime.manifest
    pixels = replace(images, labels=None).load(manifest.preprocessing, (), numbered=True)
    pixels, columns = with_items(pixels), [classes.index(name) for name in manifest.classes]
    found = np.full((len(pixels), len(columns)), np.nan)
    if version.trained_on is None:
        log.warning("Version %d does not say what it was trained on. Give none of that.", manifest.version)
    if version.out_of_fold:
        recorded = {mark.tobytes(): answer for mark, answer in zip(*version.out_of_fold, strict=True)}
        for row, mark in enumerate(fingerprints(pixels.values)):
            found[row] = recorded.get(mark.tobytes(), np.nan)
    fresh = pixels.fair_rows[~trained_rows(pixels, version.trained_on)[pixels.fair_rows]]
    if len(fresh):
        method = Method.AP2 if manifest.capabilities.dropout else Method.AP1
        found[fresh] = score(version.runtime, pixels.take(fresh), method).probabilities
    answers = np.full((len(images), len(classes)), np.nan)
    answers[pixels.files] = found @ np.eye(len(classes))[columns]
    return answers, pixels


def of_shares(old: NDArray[np.bool_], new: NDArray[np.bool_]) -> Difference:
    """Bonett and Price's interval, which holds even where the two differ on few items."""
    count = len(old) + 2
    gained, lost = ((new > old).sum() + 1) / count, ((new < old).sum() + 1) / count
    half = Z_95 * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return Difference(old.mean(), new.mean(), max(gained - lost - half, -1), min(gained - lost + half, 1))


def of_means(old: Floats, new: Floats) -> Difference:
    change, half = (new - old).mean(), Z_95 * (new - old).std(ddof=1) / math.sqrt(len(old))
    return Difference(old.mean(), new.mean(), change - half, change + half)


def verdict(items: int, found: dict[str, Difference]) -> Verdict:
    """Accuracy decides where it is clear, and otherwise the probabilities' Brier score."""
    if found and found["accuracy"].high < 0:
        return "worse"
    if items < LEAST_ITEMS:
        return "too few"
    if found["accuracy"].low > 0 or found["brier"].high < -_NEGLIGIBLE_BRIER:
        return "better"
    return "worse" if found["brier"].low > _NEGLIGIBLE_BRIER else "no clear difference"
