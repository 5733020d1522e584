"""`ap2zoo.insert_dropout`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from ap2zoo.data.images import listed
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.capture import deep_copy


def insert_dropout(
    model: nn.Module, rate: float, *, after: str | Sequence[str] | None = None, channels: bool = False
) -> nn.Module:
    """A copy of the model with dropout before its last linear layer or convolution.

    `after` puts it after each module whose name fits a pattern such as `"layer*.act1"` instead. `channels`
    drops whole channels. Load weights first: the wrapped modules' keys change.
    """
    if not 0 < rate < 1:
        raise ModelError(f"The rate of dropout must lie between 0 and 1, and is {rate}.")
    clone = deep_copy(model)
    modules = {name: module for name, module in clone.named_modules(remove_duplicate=False) if name}
    # Children come first, while their names still hold.
    for name in reversed(_last_layer(modules) if after is None else _matching(modules, after)):
        dropout = (nn.Dropout2d if channels else nn.Dropout)(rate).train(clone.training)
        wrapped = nn.Sequential(*((dropout, modules[name]) if after is None else (modules[name], dropout)))
        wrapped.training = clone.training
        clone.set_submodule(name, wrapped)
    return clone


def _last_layer(modules: dict[str, nn.Module]) -> list[str]:
    names = [name for name, module in modules.items() if isinstance(module, nn.Linear | nn.Conv2d)]
    if not names:
        raise ModelError(
            "The model holds no linear layer or convolution. Say with `after` where dropout goes."
        )
    return names[-1:]


def _matching(modules: dict[str, nn.Module], after: str | Sequence[str]) -> list[str]:
    patterns = [after] if isinstance(after, str) else after
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise ModelError(f"No module's name fits {pattern!r}. The model has {listed(list(modules), 30)}.")
    return [name for name in modules if any(fnmatchcase(name, pattern) for pattern in patterns)]
