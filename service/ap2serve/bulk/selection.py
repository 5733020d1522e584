"""Which images to label next. docs/measurements/speed.md compares the strategies."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ap2serve.promises.scores import Floats

Indices = NDArray[np.intp]

STRATEGIES = ("diverse", "least-confident", "random")
CANDIDATES_PER_CHOICE = 3
_ROUNDS = 10
_LARGEST_CLUSTERING = 1000  # the time grows with the square of the count


def doubts(probabilities: Floats, strategy: str, *, multilabel: bool = False) -> Floats:
    """Higher is less sure. Of several labels, the one that is nearest to a half counts."""
    if multilabel:
        return np.asarray(1 - np.abs(2 * probabilities - 1).min(1))
    if strategy == "least-confident":
        return np.asarray(1 - probabilities.max(1))
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return np.asarray(1 - (first - second))


def choose(
    strategy: str, doubt: Floats, embeddings: Callable[[Indices], Floats], count: int, seed: int
) -> Indices:
    """`embeddings` is asked only for the candidates, and gets their indices in ascending order."""
    random = np.random.default_rng(seed)
    if strategy == "random":
        return random.permutation(len(doubt))[:count]
    ranking = np.argsort(-doubt, kind="stable")
    if strategy == "least-confident" or count >= len(doubt):
        return ranking[:count]
    candidates = np.sort(ranking[: CANDIDATES_PER_CHOICE * count])
    points = embeddings(candidates).astype(np.float32)
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    chosen = candidates[_spread(points, doubt[candidates].astype(np.float64) + 1e-9, count, random)]
    return chosen[np.argsort(-doubt[chosen], kind="stable")]


def _spread(points: Floats, weights: Floats, count: int, random: np.random.Generator) -> Indices:
    """The point nearest to each centre of a weighted k-means. A large count is shared between two halves."""
    if count > _LARGEST_CLUSTERING:
        one, other = _centres(points, weights, 2, random)
        halves = np.array_split(np.argsort(points @ (one - other), kind="stable"), 2)
        counts = (count - count // 2, count // 2)
        return np.concatenate(
            [
                half[_spread(points[half], weights[half], n, random)]
                for half, n in zip(halves, counts, strict=True)
            ]
        )
    chosen = []
    free = np.ones(len(points), bool)
    for closeness in _centres(points, weights, count, random) @ points.T:
        chosen.append(int(np.where(free, closeness, -np.inf).argmax()))
        free[chosen[-1]] = False
    return np.array(chosen)


def _centres(points: Floats, weights: Floats, count: int, random: np.random.Generator) -> Floats:
    """Lloyd's rounds from a k-means++ start, for points of length 1."""
    starts, distances = [int(weights.argmax())], np.full(len(points), np.inf)
    while len(starts) < count:
        distances = np.minimum(distances, np.maximum(1 - points @ points[starts[-1]], 1e-9))
        chances = distances * weights
        starts.append(int(random.choice(len(points), p=chances / chances.sum())))
    centres = points[starts]
    for _ in range(_ROUNDS):
        nearest = (points @ centres.T - np.square(centres).sum(1) / 2).argmax(1)
        sums, totals = np.zeros(centres.shape), np.bincount(nearest, weights, count)
        np.add.at(sums, nearest, points * weights[:, None])
        centres[totals > 0] = sums[totals > 0] / totals[totals > 0, None]
    return centres
