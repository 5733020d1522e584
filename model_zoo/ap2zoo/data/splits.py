"""Seeded splits that keep the classes' shares."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def split_by_class(
    labels: Sequence[str] | NDArray[np.int64], share: float, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Indices of the rest and of about `share` of each class. A class of two or more is on both sides."""
    random = np.random.default_rng(seed)
    _, codes = np.unique(np.asarray(labels), return_inverse=True)
    chosen = np.zeros(len(codes), bool)
    for code in range(codes.max() + 1):
        members = random.permutation(np.flatnonzero(codes == code))
        chosen[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)
