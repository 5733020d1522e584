"""Opens whatever a user names as the model to export."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from torch import nn

from ap2serve.errors import Ap2Error
from ap2serve.text import listed
from ap2zoo.errors import ModelError, first_line
from ap2zoo.frontends.huggingface import is_saved_folder, transformers_classifier
from ap2zoo.frontends.onnx_files.reading import onnx_classifier
from ap2zoo.frontends.source import (
    ADAPTER_CONFIG,
    HUB_PREFIX,
    TIMM_PREFIX,
    LoadOptions,
    Source,
    has_an_adapter,
)
from ap2zoo.frontends.timm_models import timm_classifier
from ap2zoo.frontends.untrained import RandomWeights
from ap2zoo.frontends.weights import LOSS, load_weights


def open_source(model: nn.Module | str | Path, options: LoadOptions) -> Source:
    if not isinstance(model, str | Path):
        return Source(type(model).__name__, model)
    path = Path(model).expanduser()
    if path.suffix.lower() == ".onnx" and ".py:" not in str(model) and not is_saved_folder(str(model)):
        return onnx_classifier(path, options)
    with RandomWeights() as random:
        source = _opened(str(model), path, options)
    if untrained := [name for name in random.names_in(source.model) if not LOSS.match(name)]:
        raise ModelError(
            f"{model} has weights that were drawn at random and never loaded: {listed(untrained, 5)}. "
            "Give the trained ones as --weights, or train a model with ap2 train."
        )
    return source


def _opened(name: str, path: Path, options: LoadOptions) -> Source:
    in_file = name.rpartition(":")[0].endswith(".py")
    if is_saved_folder(name) or (name.startswith(HUB_PREFIX) and not in_file):
        return transformers_classifier(name, options)
    if name.startswith(TIMM_PREFIX) and not in_file:
        return timm_classifier(name, options)
    if os.path.isfile(path / ADAPTER_CONFIG):  # noqa: PTH113  (Path raises on long names)
        raise has_an_adapter(name)
    if ":" not in name or os.path.exists(path):  # noqa: PTH110
        raise ModelError(_not_a_source(name, path))
    module = build_model(name, options.arguments)
    if options.weights:
        load_weights(module, options.weights)
    return Source(type(module).__name__, module)


def _not_a_source(name: str, path: Path) -> str:
    if os.path.isdir(path):  # noqa: PTH112
        return f"{name} has no config.json, so it is no folder that transformers' save_pretrained wrote."
    if os.path.isfile(path) and path.suffix != ".py":  # noqa: PTH113
        if is_saved_folder(str(path.parent)):
            return f"{name} is only one file of a model. If transformers saved it, name its folder: {path.parent}"
        return f"{name} is no ONNX file. If it holds weights, name their model first: file.py:name --weights {name}"
    return (
        f"{name!r} names no model. Write timm/NAME, hf/OWNER/NAME, a folder saved by transformers, FILE.onnx, "
        "file.py:name or package.module:name."
    )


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
