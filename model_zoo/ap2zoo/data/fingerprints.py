"""Finds near copies of pictures by short hashes, which survive saving, resizing, mirroring, slight crops and exposure.

A hash says, at 16×16 places, whether the picture is brighter there than just around. Two pictures are related if
their hashes are much closer than those of the crowd around them, so that photos which all look alike, as from a
fixed camera, stay apart. docs/measurements/decisions.md says how well that works.
"""

import hashlib
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from usearch.index import Index, MetricKind, search

Fingerprints = NDArray[np.uint8]  # a row for each picture: the hash, then a digest of its exact pixels

_SIDE, _GRID = 48, 16
_HASH_BYTES, _DIGEST_BYTES = _GRID**2 // 8, 8
_SPAN = 0.86  # of each side; the margin is what a crop may take
_FINE, _COARSE = 1.2, 2.1  # standard deviations of two blurs, in pixels
_FLAT = 0.1  # grey levels; below this, rounding would decide a bit
_SHIFTS, _SCALES = (0, -0.03, 0.03), (1, 0.93, 1.07)
_CANDIDATES, _CROWD = 32, 24  # nearest pictures
_WIDER_CROWD, _SAMPLE = 0.025, 1000  # a share of all pictures, and how many stand for them
# Relatives differ in fewer bits than the square of the crowd's distance over this. The wider crowd finds long bursts.
_STRICTNESS, _WIDER_STRICTNESS = 150, 400
_MOST_EXACT_PAIRS = 5e8
_BATCH = 256


def fingerprints(pictures: NDArray[np.uint8]) -> Fingerprints:
    """`pictures` are shaped (images, channels, height, width)."""
    hashes = [
        _hashes(_small(pictures[start : start + _BATCH])) for start in range(0, len(pictures), _BATCH)
    ]
    digests = b"".join(hashlib.sha256(picture.tobytes()).digest()[:_DIGEST_BYTES] for picture in pictures)
    return np.hstack([np.concatenate(hashes), np.frombuffer(digests, np.uint8).reshape(-1, _DIGEST_BYTES)])


def relatives(pictures: NDArray[np.uint8], known: Fingerprints) -> NDArray[np.int64]:
    """Pairs of a row of `pictures` and a related row of `known`. Of exact copies in `known`, the first stands for all."""
    digests, firsts = np.unique(_digests(known), return_index=True)
    hashes = known[firsts, :_HASH_BYTES]  # in the digests' order, which is random
    index = None
    if len(pictures) * len(hashes) > _MOST_EXACT_PAIRS:
        index = Index(ndim=_GRID**2, metric=MetricKind.Hamming, dtype="b1")
        index.add(np.arange(len(hashes)), hashes, threads=1)  # more threads would give another graph each time
    pairs = []
    for start in range(0, len(pictures), _BATCH):
        batch = pictures[start : start + _BATCH]
        own = _digests(fingerprints(batch))
        places = np.searchsorted(digests, own).clip(max=len(digests) - 1)
        exact = np.c_[np.arange(len(batch)), places][digests[places] == own]
        found = np.unique(np.concatenate([exact, _near(_small(batch), hashes, index)]), axis=0)
        pairs.append(np.c_[start + found[:, 0], firsts[found[:, 1]]])
    return np.concatenate(pairs)


def _near(small: NDArray[np.float32], hashes: NDArray[np.uint8], index: Index | None) -> NDArray[np.int64]:
    """The search proposes candidates for each mirror image, and each is then tried against every crop."""
    count = min(_CANDIDATES, len(hashes))
    candidates, distances = [], []
    for mirrored in (small, small[:, ::-1], small[:, :, ::-1], small[:, ::-1, ::-1]):
        crops = np.stack([_hashes(mirrored, *crop) for crop in product(_SCALES, _SHIFTS, _SHIFTS)])
        if index is None:
            matches = search(hashes, crops[0], count, MetricKind.Hamming, exact=True, threads=1)
        else:
            matches = index.search(crops[0], count, threads=1)
        candidates.append(matches.keys.reshape(len(small), count).astype(np.int64))
        distances.append(_distances(crops[:, :, None], hashes[candidates[-1]]).min(0))
    crowd = np.sort(distances)[..., min(_CROWD, count - 1)].min(0)
    wider_crowd = np.quantile(_distances(_hashes(small)[:, None], hashes[:_SAMPLE]), _WIDER_CROWD, axis=1)
    limit = np.maximum(crowd**2 / _STRICTNESS, wider_crowd**2 / _WIDER_STRICTNESS)
    related = np.array(distances) + 1 < limit[:, None]
    return np.c_[related.nonzero()[1], np.array(candidates)[related]]


def _distances(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.int64]:
    words = zip(*(np.moveaxis(side.view(np.uint64), -1, 0) for side in (first, second)), strict=True)
    return np.asarray(sum(np.bitwise_count(one ^ other).astype(np.int16) for one, other in words), np.int64)


def _digests(known: Fingerprints) -> NDArray[np.uint64]:
    return known[:, _HASH_BYTES:].copy().view("<u8")[:, 0]


def _small(pictures: NDArray[np.uint8]) -> NDArray[np.float32]:
    greys = (Image.fromarray(picture.mean(0, dtype=np.float32)) for picture in pictures)
    return np.stack([np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)) for grey in greys])


def _hashes(small: NDArray[np.float32], scale: float = 1, down: float = 0, right: float = 0) -> NDArray[np.uint8]:
    fine, coarse = (_blur(scale, down, blur) @ small @ _blur(scale, right, blur).T for blur in (_FINE, _COARSE))
    return np.packbits((fine - coarse > _FLAT).reshape(len(small), -1), axis=1)


@cache
def _blur(scale: float, shift: float, deviation: float) -> NDArray[np.float32]:
    """Gaussian weights, shaped (places, pixels), along one side."""
    places = _SIDE * (0.5 + shift + scale * _SPAN * ((np.arange(_GRID) + 0.5) / _GRID - 0.5))
    weights = np.exp(-0.5 * ((np.arange(_SIDE) + 0.5 - places[:, None]) / deviation) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)
