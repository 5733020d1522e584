"""Finds near copies of pictures by short hashes, which survive saving, resizing, mirroring, slight crops and exposure.

A hash says, at 16×16 places, whether the picture is brighter there than just around. Two pictures are related if
their hashes are much closer than those of the crowd around them, so that photos which all look alike, as from a
fixed camera, stay apart. docs/measurements/promises.md says how well that works.
"""

import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from usearch.compiled import MetricKind
from usearch.index import Index, search

# A row for each picture: the hash, a digest of its exact pixels, and in a training record its item's mark.
Fingerprints = NDArray[np.uint8]

_SIDE, _GRID = 48, 16
_HASH_BYTES = _GRID**2 // 8
PICTURE_BYTES = _HASH_BYTES + 8
_SPAN = 0.86  # of each side; the margin is what a crop may take
_FINE, _COARSE = 1.2, 2.1  # standard deviations of two blurs, in pixels
_FLAT = 0.1  # grey levels; below this, rounding would decide a bit
_SHIFTS, _SCALES = (0, -0.03, 0.03), (1, 0.93, 1.07)
_CANDIDATES, _CROWD = 32, 24  # nearest pictures
_WIDER_CROWD, _SAMPLE = 0.025, 1000  # a share of all pictures, and how many stand for them
# Relatives differ in fewer bits than the square of the crowd's distance over this. The wider crowd finds long bursts.
_STRICTNESS, _WIDER_STRICTNESS = 150, 400
_MOST_BITS, _DETAILED_SIDE = 56, 24  # a smaller picture has too few pixels to tell a distant copy from chance
_MOST_EXACT_PAIRS = 5e8
_BATCH = 256


def fingerprints(pictures: NDArray[np.uint8]) -> Fingerprints:
    """`pictures` are shaped (images, channels, height, width)."""
    starts = range(0, len(pictures), _BATCH)
    hashes = [_packed(_bits(_small(pictures[start : start + _BATCH]))[:, 0]) for start in starts]
    return np.hstack([np.concatenate(hashes), _digests(pictures).view(np.uint8).reshape(len(pictures), -1)])


def relatives(pictures: NDArray[np.uint8], known: Fingerprints) -> NDArray[np.int64]:
    """Pairs of a row of `pictures` and a related row of `known`, where the first of exact copies stands for all."""
    digests, firsts = np.unique(known[:, _HASH_BYTES:PICTURE_BYTES].copy().view("<u8"), return_index=True)
    hashes = known[firsts, :_HASH_BYTES]  # in the digests' order, which is random
    index = None
    if len(pictures) * len(hashes) > _MOST_EXACT_PAIRS:
        index = Index(ndim=_GRID**2, metric=MetricKind.Hamming, dtype="b1")
        index.add(
            np.arange(len(hashes)), hashes, threads=1
        )  # more threads would give another graph each time
    pairs = []
    for start in range(0, len(pictures), _BATCH):
        batch = pictures[start : start + _BATCH]
        own = _digests(batch)
        places = np.searchsorted(digests, own).clip(max=len(digests) - 1)
        exact = np.c_[np.arange(len(batch)), places][digests[places] == own]
        found = np.unique(np.concatenate([exact, _near(batch, hashes, index)]), axis=0)
        pairs.append(np.c_[start + found[:, 0], firsts[found[:, 1]]])
    return np.concatenate(pairs)


def _near(pictures: NDArray[np.uint8], hashes: NDArray[np.uint8], index: Index | None) -> NDArray[np.int64]:
    """The search proposes candidates for each mirror image, and each is then tried against every crop."""
    small = _small(pictures)
    bits = np.concatenate([_bits(small, scale, _SHIFTS) for scale in _SCALES], 1).swapaxes(0, 1)
    count, candidates, distances = min(_CANDIDATES, len(hashes)), [], []
    for axes in ((), (2,), (3,), (2, 3)):
        crops = _packed(np.flip(bits, axes))
        if index is None:
            matches = search(hashes, crops[0], count, MetricKind.Hamming, exact=True, threads=1)
        else:
            matches = index.search(crops[0], count, threads=1)
        candidates.append(matches.keys.reshape(len(pictures), count).astype(np.int64))
        distances.append(_distances(crops[:, :, None], hashes[candidates[-1]]).min(0))
    crowd = np.sort(distances)[..., min(_CROWD, count - 1)].min(0)
    wider_crowd = np.quantile(_distances(_packed(bits[0])[:, None], hashes[:_SAMPLE]), _WIDER_CROWD, axis=1)
    limit = np.maximum(crowd**2 / _STRICTNESS, wider_crowd**2 / _WIDER_STRICTNESS)
    limit = limit.clip(max=_MOST_BITS * min(min(pictures.shape[2:]) / _DETAILED_SIDE, 1) ** 2)
    related = np.array(distances) + 1 < limit[:, None]
    return np.column_stack([related.nonzero()[1], np.array(candidates)[related]])


def _distances(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.int64]:
    words = zip(*(np.moveaxis(side.view(np.uint64), -1, 0) for side in (first, second)), strict=True)
    return np.asarray(sum(np.bitwise_count(one ^ other).astype(np.int16) for one, other in words), np.int64)


def _digests(pictures: NDArray[np.uint8]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(hashlib.sha256(one.tobytes()).digest()[:8] for one in pictures), "<u8")


def _small(pictures: NDArray[np.uint8]) -> NDArray[np.float32]:
    greys = (Image.fromarray(picture.mean(0, dtype=np.float32)) for picture in pictures)
    return np.stack([np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)) for grey in greys])


def _bits(
    small: NDArray[np.float32], scale: float = 1, shifts: tuple[float, ...] = (0,)
) -> NDArray[np.bool_]:
    """Shaped (images, crops, 16, 16), with a crop for each pair of a shift down and a shift to the right."""
    fine, coarse = (
        _blur(scale, shifts, blur) @ small @ _blur(scale, shifts, blur).T for blur in (_FINE, _COARSE)
    )
    bits = (fine - coarse > _FLAT).reshape(len(small), len(shifts), _GRID, len(shifts), _GRID)
    return bits.swapaxes(2, 3).reshape(len(small), -1, _GRID, _GRID)


def _packed(bits: NDArray[np.bool_]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(np.packbits(bits.reshape(*bits.shape[:-2], -1), axis=-1))


@cache
def _blur(scale: float, shifts: tuple[float, ...], deviation: float) -> NDArray[np.float32]:
    """Gaussian weights along one side, shaped (places of every shift, pixels)."""
    places = _SIDE * (0.5 + np.add.outer(shifts, scale * _SPAN * ((np.arange(_GRID) + 0.5) / _GRID - 0.5)))
    weights = np.exp(-0.5 * ((np.arange(_SIDE) + 0.5 - places.reshape(-1, 1)) / deviation) ** 2)
    weights[weights < 1e-9] = 0  # denormal numbers are slow
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)
