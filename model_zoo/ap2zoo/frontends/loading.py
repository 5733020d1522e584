"""Builds a user's model from an import path and a weights file, and reads its class names."""

import importlib
import importlib.util
import os
import pickle
import sys
import unicodedata
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ap2serve.errors import Ap2Error, DataError
from ap2serve.internal import printable
from ap2zoo.data.images import listed
from ap2zoo.data.text import read_text
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.capture import first_line

_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_WRAPPER_PREFIXES = ("", "module.", "_orig_mod.", "model.")
_MAX_CLASS_FILE_BYTES = 1 << 24


def build_model(path: str, arguments: Mapping[str, Any]) -> nn.Module:
    """`path` is `package.module:name` or `file.py:name`, of a module, its class, or a function that makes it."""
    source, _, name = path.rpartition(":")
    if not source or not name:
        raise ModelError(f"{path!r} is no import path. Write package.module:name, or file.py:name.")
    try:
        found = reduce(getattr, name.split("."), _imported(source))
        model = found if isinstance(found, nn.Module) and not arguments else found(**arguments)
    except Ap2Error:
        raise
    except (Exception, SystemExit) as error:  # the user's code runs here
        raise ModelError(f"{path} gives no model: {type(error).__name__}: {first_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise ModelError(f"{path} gives a {type(model).__name__}, not an nn.Module.")
    return model


def _imported(source: str) -> Any:
    """As Python would run it: a file sees its neighbours, and a module's name the working folder."""
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    file = Path(source).expanduser().resolve()
    sys.path.insert(0, str(file.parent))
    spec = importlib.util.spec_from_file_location(f"_user_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_weights(model: nn.Module, file: Path) -> None:
    """From safetensors, or from a state dict or checkpoint of `torch.save`. No code in the file is run."""
    state = _read_state(file)
    wanted = model.state_dict().keys()
    renamed = (
        {key.removeprefix(prefix): value for key, value in state.items()} for prefix in _WRAPPER_PREFIXES
    )
    state = max(renamed, key=lambda candidate: len(wanted & candidate.keys()))
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise ModelError(f"{file} does not fit the model. {' '.join(str(error).split()[:60])}") from error
    if missing or unexpected:
        lacks = f" It lacks {listed(missing, 5)}." if missing else ""
        extra = f" The model has no {listed(unexpected, 5)}." if unexpected else ""
        raise ModelError(f"{file} does not fit the model.{lacks}{extra}")


def _read_state(file: Path) -> dict[str, Tensor]:
    try:
        state = (
            load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        )
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{file} is damaged, or holds pickled objects, whose loading could run any code. "
            "Save the weights alone, with torch.save(model.state_dict(), path), or call ap2zoo.export in Python."
        ) from error
    except Exception as error:  # zip, pickle and safetensors each raise their own
        raise ModelError(f"{file} cannot be read as weights: {first_line(error)}") from error
    if isinstance(state, Mapping):
        state = next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise ModelError(f"{file} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    return dict(state)


def read_classes(names_or_file: str) -> list[str]:
    """Names with commas between them, or a text file with one name a line."""
    if "," in names_or_file and not os.path.isfile(names_or_file):  # noqa: PTH113  (Path raises on long names)
        names = names_or_file.split(",")
    else:
        names = [line for line in _read_text(Path(names_or_file)).splitlines() if line.strip()]
    names = [unicodedata.normalize("NFC", " ".join(name.split())) for name in names]
    if damaged := [name for name in names if printable(name) != name]:
        raise DataError(f"The class name {listed(damaged)} holds control characters. Remove them.")
    return names


def _read_text(file: Path) -> str:
    try:
        if file.stat().st_size > _MAX_CLASS_FILE_BYTES:
            raise DataError(f"{file} is too large for a list of classes.")
        text = read_text(file)
    except OSError as error:
        raise DataError(
            f"{file} cannot be read: {error.strerror}. Give a file of class names, or names with commas between."
        ) from error
    if text is None:
        raise DataError(f"{file} is not a text file. Save it in UTF-8, with one class name a line.")
    return text
