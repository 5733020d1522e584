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

# Before a name, as in `0 red`, `001.Albatross` and `n02085620-Chihuahua`, but not in `1.5 l` or `3d`.
_NUMBER = re.compile(r"(\d+|n\d{8})[\s_.,:;)-]+(?=[^\W\d_])")
_SEPARATORS = re.compile(r"""[\s_.,:;/\\|()'\u2019"\u2013-]+""")


def name_key(name: str) -> str:
    """The same for `Ankle boot`, `AnkleBoot`, `ankle_boot.` and `09-ankle-boot`.

    Distinct classes can share a key, as `Co` and `CO` or `10 km` and `20 km` do, so it never merges names alone.
    """
    return spelling_key(_numbered(name)[1])


def spelling_key(name: str) -> str:
    """Without case, separators and leading zeros. `1.5` and `15` stay apart, and so do `A-` and `A`, `-1` and `1`."""

    def separator(match: re.Match[str]) -> str:
        before, after = text[: match.start()][-1:], text[match.end() :][:1]
        is_sign = match[0] == "-" and (not after or (not before and after.isdigit()))
        return "-" if is_sign else "." if before.isdigit() and after.isdigit() else ""

    text = re.sub(r"(?<![\d.,])0+(?=\d)|(?<=\d)\.0+$", "", _folded(name))
    return _SEPARATORS.sub(separator, text) or text


def _numbered(name: str) -> tuple[str | None, str]:
    text = _folded(name)
    match = _NUMBER.match(text)
    return (spelling_key(match[1]), text[match.end() :]) if match else (None, text)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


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
