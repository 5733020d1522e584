"""Finds a model's weights in a file as training scripts save it. No code in the file is run."""

import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ap2serve.text import listed
from ap2zoo.errors import ModelError, first_line

# Where a file holds the model twice, as with a moving average, the earlier name wins.
_USUAL_NAMES = ("state_dict", "model_state_dict", "model_state", "model", "net", "module")
LOSS = re.compile(r"[^.]*((?<![a-z])loss|loss(?![a-z])|criterion)[^.]*\.|n_averaged$", re.IGNORECASE)
_TRAINING_STATE = re.compile(r"optim|(?<![a-z])(ema|swa|avg|average[d]?)(?![a-z])", re.IGNORECASE)
_SAVE_ALONE = "Save the weights alone, with torch.save(model.state_dict(), path)."
# torch cannot list what a file of its old format names.
_USUAL_OBJECTS = [
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
]

Key = tuple[str, ...]


def load_weights(model: nn.Module, file: Path) -> None:
    """From safetensors, or from a state dict or checkpoint of `torch.save`."""
    own_keys = list(model.state_dict())
    # `torch.compile` and `DataParallel` may wrap any part of a model.
    wrappers = {"_orig_mod"} | ({"module"} - {part for key in own_keys for part in key.split(".")})
    wanted = {_parts(key, wrappers): key for key in own_keys}
    found = {_parts(path + key, wrappers): (path, value) for path, key, value in _tensors(_read(file))}
    if not found:
        raise ModelError(f"{file} holds no state dict. {_SAVE_ALONE}")
    (prefix, own_prefix), *copies = _prefixes(found, wanted, file)
    inside = {key: own_prefix + key[len(prefix) :] for key in found if key[: len(prefix)] == prefix}
    _load(model, {wanted.get(own, ".".join(own)): found[key][1] for key, own in inside.items()}, file)
    state_dicts = {found[key][0] for key in inside}

    def is_weight(key: Key) -> bool:
        """Unlike a score, a generator's state, or a second copy of the model that was saved apart."""
        if _TRAINING_STATE.search(".".join(key)) or any(LOSS.match(f"{part}.") for part in key):
            return False
        is_copy = any(key[: len(other)] == other for other, _ in copies)
        return found[key][0] in state_dicts or (key[-1] in ("weight", "bias") and not is_copy)

    if unused := [".".join(key) for key in found if key not in inside and is_weight(key)]:
        raise ModelError(
            f"{file} holds weights that the model would leave unused: {listed(unused, 5)}. Name the model that "
            f"has them all. If they served only in training: {_SAVE_ALONE}"
        )


def _load(model: nn.Module, state: Mapping[str, Any], file: Path) -> None:
    try:
        unmatched = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise ModelError(f"{file} does not fit the model. {' '.join(str(error).split()[:60])}") from error
    missing, unexpected = ([key for key in keys if not LOSS.match(key)] for keys in unmatched)
    if missing or unexpected:
        lacks = f" It lacks {listed(missing, 5)}." if missing else ""
        extra = f" The model has no {listed(unexpected, 5)}." if unexpected else ""
        raise ModelError(f"{file} does not fit the model.{lacks}{extra}")


def _parts(key: str, wrappers: Collection[str]) -> Key:
    return tuple(part for part in key.split(".") if part not in wrappers)


def _prefixes(saved: Collection[Key], wanted: Collection[Key], file: Path) -> list[tuple[Key, Key]]:
    """What stands before the keys that both share: in the file, and in a model that is itself a wrapper.

    There is a pair for each copy of the model in the file, and the first is the one to take.
    """
    first = next(iter(wanted), ())
    shared = [first[:end] for end in range(len(first)) if all(key[:end] == first[:end] for key in wanted)]
    matches = Counter(
        (key[:start], own)
        for key in saved
        for start in range(len(key))
        for own in shared
        if own + key[start:] in wanted
    )

    def rank(pair: tuple[Key, Key]) -> tuple[int, int, list[int]]:
        places = [(*_USUAL_NAMES, part).index(part) for part in pair[0]]
        return -matches[pair], len(pair[1]), places

    best, *others = sorted(matches, key=rank) or [((), ())]
    if rivals := [".".join(pair[0]) for pair in others if rank(pair) == rank(best)]:
        raise ModelError(
            f"{file} holds several models that fit: {listed(['.'.join(best[0]), *rivals], 5)}. {_SAVE_ALONE}"
        )
    return [best, *(pair for pair in others if matches[pair] == matches[best])]


def _tensors(content: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, str, Any]]:
    """Each with the dotted path of the dictionary that holds it, and its key there."""
    if isinstance(content, Mapping) and id(content) not in parents:
        for key, value in content.items():
            if isinstance(key, str) and (isinstance(value, Tensor) or key.endswith("_extra_state")):
                yield path, key, value
            elif isinstance(key, str):
                yield from _tensors(value, f"{path}{key}.", (*parents, id(content)))


class _Ignored:
    """Stands in for numpy's objects, whose state is a tuple."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _AsDictionary:
    """Stands in for any other object. torch sets items only on dictionaries, which many settings are."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _read(file: Path) -> Any:
    """Settings and scores beside the weights become empty stand-ins: their classes are never even imported."""
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        zipped = zipfile.is_zipfile(file)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else _USUAL_OBJECTS
        stand_ins: list[Any] = [(_Ignored if n.startswith("numpy.") else _AsDictionary, n) for n in names]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{file} is damaged, or holds pickled objects, whose loading could run any code. {_SAVE_ALONE}"
        ) from error
    except Exception as error:  # zip, pickle and safetensors each raise their own
        raise ModelError(f"{file} cannot be read as weights: {first_line(error)}") from error
