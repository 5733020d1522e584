"""Class names: from the user, from a file, or from the model's source."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ap2serve.errors import DataError, OptionError
from ap2serve.internal import ENCODING_ADVICE, printable, read_text
from ap2zoo.data.class_matching import listed
from ap2zoo.frontends.source import Source

log = logging.getLogger(__name__)

_MAX_CLASS_FILE_BYTES = 1 << 24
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
    return names


def read_classes(names_or_file: str, encoding: str | None = None) -> list[str]:
    """Names with commas between them, or a text file with one name a line."""
    if "," in names_or_file and not os.path.isfile(names_or_file):  # noqa: PTH113  (Path raises on long names)
        return _tidied(names_or_file.split(","))
    lines = _read_text(Path(names_or_file), encoding).splitlines()
    return _numbered(_tidied([line for line in lines if line.strip()]))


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


def _read_text(file: Path, encoding: str | None) -> str:
    try:
        if file.stat().st_size > _MAX_CLASS_FILE_BYTES:
            raise DataError(f"{file} is too large for a list of classes.")
        text = read_text(file, encoding)
    except OSError as error:
        raise DataError(
            f"{file} cannot be read: {error.strerror}. Give a file of class names, or names with commas between. "
            + _ONE_LOGIT
        ) from error
    if text is None:
        raise DataError(
            f"{file} is not a text file in a known encoding. Save it in UTF-8, or {ENCODING_ADVICE}."
        )
    return text
