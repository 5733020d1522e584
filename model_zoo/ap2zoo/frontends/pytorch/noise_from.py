"""Keeps only the noise from one layer on, while a model is captured."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.draws import without_dropout


def find_layer(model: nn.Module, name: str) -> str:
    """The path of the module with this name, or of the only one whose path ends so."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    found = [name] if name in paths else [path for path in paths if path.endswith(f".{name}")]
    if len(found) == 1:
        return found[0]
    near = ", ".join(found[:4] or get_close_matches(name, paths, 4, cutoff=0))
    count = "several layers" if found else "no layer"
    raise ModelError(
        f"--noise-from: the model has {count} called {name!r}. Give a whole name, such as {near}."
    )


class QuietUntil(TorchFunctionMode):
    """Keeps the model in evaluation mode, and its dropout off, until the forward reaches `layer`.

    With no layer it changes nothing, unless the noise is to stay off `throughout`.
    """

    def __init__(self, model: nn.Module, layer: str | None, throughout: bool) -> None:
        super().__init__()
        self._quiet = False
        if layer is not None or throughout:
            self._training = [module for module in model.modules() if module.training]
            model.register_forward_pre_hook(lambda *_: self._switch(quiet=True))
        if layer is not None:
            for module in model.get_submodule(layer).modules():  # a list of layers is itself never called
                module.register_forward_pre_hook(lambda *_: self._switch(quiet=False))

    def _switch(self, *, quiet: bool) -> None:
        self._quiet = quiet
        for module in self._training:
            module.training = not quiet

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return without_dropout(func, args, kwargs or {}) if self._quiet else func(*args, **(kwargs or {}))
