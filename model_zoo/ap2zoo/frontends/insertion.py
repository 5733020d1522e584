"""`ap2zoo.insert_dropout`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from torch import fx, nn

from ap2serve.text import listed
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.calls import ancestors
from ap2zoo.frontends.pytorch.capture import class_scores, deep_copy

log = logging.getLogger(__name__)


def insert_dropout(
    model: nn.Module, rate: float, *, after: str | Sequence[str] | None = None, channels: bool = False
) -> nn.Module:
    """A copy of the model with dropout before the last linear layer or convolution on the way to its logits.

    `after` puts it after each module whose name fits a pattern such as `"layer*.act1"` instead. `channels`
    drops whole channels. Load weights first: the wrapped modules' keys change.
    """
    if not 0 < rate < 1:
        raise ModelError(f"The rate of dropout must lie between 0 and 1, and is {rate}.")
    clone = deep_copy(model)
    modules = {name: module for name, module in clone.named_modules(remove_duplicate=False) if name}
    # Children come first, while their names still hold.
    for name in reversed(_last_layer(clone, modules) if after is None else _matching(modules, after)):
        dropout = (nn.Dropout2d if channels else nn.Dropout)(rate).train(clone.training)
        wrapped = nn.Sequential(*((dropout, modules[name]) if after is None else (modules[name], dropout)))
        wrapped.training = clone.training
        clone.set_submodule(name, wrapped)
    return clone


def _layers(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if isinstance(inner, nn.Linear | nn.Conv2d)]


class _Unknown(fx.Proxy):
    """Unlike torch's own stand-in it has a length, and so has its `shape`."""

    def __len__(self) -> int:
        return 4

    def __getattr__(self, name: str) -> Any:
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})


class _Walk(fx.Tracer):
    """Follows a forward with no input. A module that cannot be followed stays one call."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Unknown(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        return next(self._answers)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if _layers(m) not in ([], [m]):
            for answer in (False, True):  # to checks of shapes: `if wrong: raise`, or else `assert right`
                self._answers = iter([answer] * 100)  # so that a `while` ends
                with suppress(Exception):  # the model's own code runs here
                    result = forward(*args, **kwargs)
                    return class_scores(result) if self.path_of_module(m) == "0" else result
        return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)


def _last_layer(model: nn.Module, modules: dict[str, nn.Module]) -> list[str]:
    """By all its names, since the forward may use any of them."""
    graph = _Walk().trace(nn.Sequential(deep_copy(model).eval()))
    needed, root = ancestors([graph.output_node()]), nn.Sequential(model)
    calls = reversed(graph.find_nodes(op="call_module"))
    run = (root.get_submodule(call.target) for call in calls if call in needed)
    layers = next(filter(None, map(_layers, run)), [])
    if len(layers) > 1:
        log.warning(
            "The forward cannot be followed without images, so dropout goes before the layer declared last."
        )
    if not (names := [name for name, module in modules.items() if module in layers[-1:]]):
        raise ModelError(
            "The model runs no linear layer or convolution. Say with `after` where dropout goes."
        )
    return names


def _matching(modules: dict[str, nn.Module], after: str | Sequence[str]) -> list[str]:
    patterns = [after] if isinstance(after, str) else after
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise ModelError(f"No module's name fits {pattern!r}. The model has {listed(list(modules), 30)}.")
    return [name for name in modules if any(fnmatchcase(name, pattern) for pattern in patterns)]
