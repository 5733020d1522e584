"""Which of a model's classes each of the data's labels means."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError

_OTHER_CLASSES = (
    "\nGive the labels the model's names, or teach a model your classes with ap2 train. "
    "Export and calibration also take images without labels, all in one folder."
)


def class_indices(labels: Sequence[str], classes: Sequence[str]) -> NDArray[np.int64]:
    index_of = {unicodedata.normalize("NFC", name): index for index, name in enumerate(classes)}
    # A folder cannot be called "T-shirt/top", so the usual stand-ins match too, and so does "T-shirt".
    for name, index in list(index_of.items()):
        for stand_in in "_- ":
            index_of.setdefault(name.replace("/", stand_in), index)
    # ImageNet's names list synonyms: "tench" stands for "tench, Tinca tinca".
    starts = [re.split("[/,]", name)[0] for name in list(index_of)[: len(classes)]]
    counts = Counter(starts)
    index_of |= {start: index for index, start in enumerate(starts) if counts[start] == 1}
    found = set(labels)
    if not found & index_of.keys() and found <= {str(index) for index in range(len(classes))}:
        return np.array([int(label) for label in labels], np.int64)
    synsets = {label for label in found - index_of.keys() if re.fullmatch(r"n\d{8}", label)}
    if len(synsets) == len(classes):  # ImageNet's folders carry WordNet's numbers, in the classes' order
        index_of = {label: index for index, label in enumerate(sorted(synsets))}
    if unknown := sorted(found - index_of.keys()):
        raise DataError(
            f"The data has labels that the model does not know: {listed(unknown)}. "
            f"Its classes are {listed(classes)}.{_OTHER_CLASSES if 2 * len(unknown) > len(found) else ''}"
        )
    return np.array([index_of[label] for label in labels], np.int64)


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
