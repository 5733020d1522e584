"""Which of a model's classes each of the data's labels means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2serve.text import listed

_OTHER_CLASSES = (
    "\nGive the labels the model's names, or teach a model your classes with ap2 train. "
    "Export and calibration also take images without labels, all in one folder."
)

# Before a name, as in `0 red`, `001.Albatross` and `n02085620-Chihuahua`, but not in `1.5 l` or `3d`.
_NUMBER = re.compile(r"(\d+|n\d{8})[\s_.,:;)-]+(?=[^\W\d_])")
_BARE_NUMBER = re.compile(r"(?:class|label)?(\d+)")  # of a key
_SYNSET = re.compile(r"n\d{8}(?!\d)")  # WordNet's id
_IMAGENET_ENDS = {"n01440764": "tench", "n15075141": "toilet"}
_SEPARATORS = re.compile(r"""[\s\0_.,:;/\\|()'\u2019"\u2013-]+""")


def name_key(name: str) -> str:
    """The same for `Ankle boot`, `AnkleBoot`, `ankle_boot.` and `09-ankle-boot`.

    Distinct classes can share a key, as `Co` and `CO` or `10 km` and `20 km` do, so it never merges names alone.
    """
    text = _folded(name)
    return spelling_key(text[match.end() :] if (match := _NUMBER.match(text)) else text)


def spelling_key(name: str) -> str:
    """Without case, separators and leading zeros. `1.5` and `15` stay apart, and so do `A-` and `A`, `-1` and `1`."""

    def separator(match: re.Match[str]) -> str:
        before, after = text[: match.start()][-1:], text[match.end() :][:1]
        is_sign = match[0] == "-" and (not after or (not before and after.isdigit()))
        return "-" if is_sign else "." if before.isdigit() and after.isdigit() else ""

    text = re.sub(r"(?<![\d.,])0+(?=\d)|(?<=\d)\.0+$", "", _folded(name))
    return _SEPARATORS.sub(separator, text) or text


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def is_slip(name: str, count: int, usual: int) -> bool:
    """Whether a spelling is too rare beside the usual one to mean something else. In a symbol, case matters."""
    return len(name) > 2 and count <= 2 and 5 * count <= usual


def class_indices(
    labels: Sequence[str], classes: Sequence[str], vocabulary: Collection[str] = ()
) -> NDArray[np.int64]:
    """By name, or else by id. `vocabulary` has the labels of the whole data set, if these are only a part."""
    found = sorted(set(labels))
    index_of = _by_name(found, classes) or _by_id(sorted({*found, *vocabulary}), classes)
    if unknown := [label for label in found if label not in index_of]:
        raise DataError(
            f"The data has labels that the model does not know: {listed(unknown)}. "
            f"Its classes are {listed(classes)}.{_OTHER_CLASSES if 2 * len(unknown) > len(found) else ''}"
        )
    meant: dict[int, str] = {}
    for label in found:
        if (other := meant.setdefault(index_of[label], label)) != label:
            raise DataError(
                f"The labels {other!r} and {label!r} both fit the model's class {classes[index_of[label]]!r}. "
                "If they are one class, give them one name."
            )
    return np.array([index_of[label] for label in labels], np.int64)


def _by_name(labels: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """The strictest comparison that finds a class for a label decides."""
    own, theirs = _key_for(labels), _key_for(classes)
    comparisons: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
        (composed, composed),
        (spelling_key, spelling_key),
        (_synset, _synset),
        (own, theirs),
        (own, lambda name: theirs(re.split("[/,]", name)[0])),  # "tench" stands for "tench, Tinca tinca"
    ]
    index_of: dict[str, int] = {}
    for label_key, class_key in comparisons:
        indices = defaultdict(list)
        for index, name in enumerate(classes):
            indices[class_key(name)].append(index)
        for label in labels:
            if label in index_of or not (fitting := indices[label_key(label)]):
                continue
            if len(fitting) > 1:
                names = listed([classes[index] for index in fitting])
                raise DataError(
                    f"The label {label!r} fits the classes {names}. Spell it as the one that it means."
                )
            index_of[label] = fitting[0]
    return index_of


def _key_for(names: Sequence[str]) -> Callable[[str], str]:
    """Numbers are a numbering only if every name has one. Beside `van`, the 2 of `2 doors` is part of the name."""
    return name_key if all(_NUMBER.match(_folded(name)) for name in names) else spelling_key


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _synset(name: str) -> str:
    return match[0] if (match := _SYNSET.match(name)) else name


def _by_id(labels: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """A number is a class's place from 0 or from 1, or the number in its name. Only one reading may fit them all."""
    if len(labels) == len(classes) == 1000 and all(map(_SYNSET.fullmatch, labels)):
        # ImageNet's own order is that of its ids. A list in any other order has other ends.
        in_order = all(_IMAGENET_ENDS.get(labels[end], "\0") in classes[end].lower() for end in (0, -1))
        return {label: index for index, label in enumerate(labels)} if in_order else {}
    numbers = {label: m[1] for label in labels if (m := _BARE_NUMBER.fullmatch(spelling_key(label)))}

    def reading(ids: Sequence[object]) -> dict[str, int]:
        index_of = {str(number): index for index, number in enumerate(ids)}
        fits = len(index_of) == len(classes) and set(numbers.values()) <= index_of.keys()
        return {label: index_of[number] for label, number in numbers.items()} if fits else {}

    from_0 = reading(range(len(classes)))
    in_names = [" ".join(re.findall(r"\d+", spelling_key(name))) for name in classes]
    other = reading(in_names) or reading(range(1, len(classes) + 1))
    if from_0 and other and from_0 != other:
        label = next(label for label in from_0 if from_0[label] != other[label])
        raise DataError(
            f"The label {label!r} could mean {classes[from_0[label]]!r} or {classes[other[label]]!r}, depending on "
            "how the classes are numbered. Label the images with the classes' names."
        )
    return from_0 or other
