"""Class names: from the user, from a file, or from the model's source."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from ap2serve.errors import DataError, OptionError
from ap2serve.text import listed, printable
from ap2serve.text_files import read_text
from ap2zoo.data.class_matching import name_key, spelling_key
from ap2zoo.frontends.class_files import names_in
from ap2zoo.frontends.source import Source

log = logging.getLogger(__name__)

_MAX_CLASS_FILE_BYTES = 1 << 24
_KEYS: tuple[Callable[[str], str], ...] = (str, spelling_key, name_key)  # the strictest first
_ONE_LOGIT = "A single logit takes two names, the negative class first: no,yes."


def class_names(source: Source, given: Sequence[str] | None) -> list[str]:
    classes = _numbered(_tidied(source.classes)) if given is None and source.classes else given
    if given is None and classes and len(classes) == 1:  # the name of a single logit
        classes = [f"not {classes[0]}", classes[0]]
    if classes is None:
        raise OptionError(f"{source.name} brings no class names. Give --classes, in the order of its logits.")
    if isinstance(classes, str | set | frozenset | dict) or len(classes) < 2:
        raise OptionError(
            f"classes must be a list of at least two names, in the order of the model's logits. {_ONE_LOGIT}"
        )
    names = [str(name) for name in classes]
    if not all(name.strip() for name in names):
        raise OptionError("A class has an empty name.")
    if repeated := _repeated(names):
        raise OptionError(f"Several classes are called {listed(repeated)}. Give each a name of its own.")
    if given is not None and source.classes:
        _check_order(names, source)
    return names


def _check_order(names: Sequence[str], source: Source) -> None:
    """Names may be replaced, but one that the source knows must stay with its logit."""
    own = [str(name) for name in source.classes or ()]
    places = defaultdict(list)
    for index, name in enumerate(own):
        if name != str(index):  # which only stands in for a name
            for key in _KEYS:
                places[key, key(name)].append(index)
    for index, name in enumerate(names, -1 if len(own) == 1 else 0):  # a single logit is the second class
        if index not in next(filter(None, (places[key, key(name)] for key in _KEYS)), [index]):
            raise OptionError(
                f"--classes has {name!r} in another place than {source.name}, whose own names are in the order "
                f"{listed(own)}. Follow that order, or leave --classes out."
            )


def read_classes(names_or_file: str, encoding: str | None = None) -> list[str]:
    """Names with commas between them, or a file of them."""
    if "," in names_or_file and not os.path.isfile(names_or_file):  # noqa: PTH113  (Path raises on long names)
        return _tidied(names_or_file.split(","))
    if not os.path.isfile(names_or_file):  # noqa: PTH113
        raise DataError(
            f"{names_or_file} cannot be read. Give a file of class names, or names with commas between. {_ONE_LOGIT}"
        )
    if Path(names_or_file).stat().st_size > _MAX_CLASS_FILE_BYTES:
        raise DataError(f"{names_or_file} is too large for a list of classes.")
    return _numbered(_tidied(names_in(read_text(Path(names_or_file), encoding), names_or_file)))


def _tidied(names: Sequence[str]) -> list[str]:
    names = [unicodedata.normalize("NFC", " ".join(str(name).split())) for name in names]
    if damaged := [name for name in names if printable(name) != name]:
        raise DataError(f"The class name {listed(damaged)} holds control characters. Remove them.")
    return names


def _repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _numbered(names: list[str]) -> list[str]:
    """Published lists repeat names: ImageNet's has a crane that flies and one that lifts."""
    repeated = set(_repeated(names))
    numbered = {index: f"{name} ({index})" for index, name in enumerate(names) if name in repeated}
    if numbered:
        log.info("Classes that share a name get their index: %s", listed(list(numbered.values()), 4))
    return [numbered.get(index, name) for index, name in enumerate(names)]
