"""Tells the weights that a model's code drew at random from those that it loaded or trained."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class RandomWeights(TorchDispatchMode):
    """While active, follows every random draw, and all that is computed from draws alone."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._random: WeakSet[torch.UntypedStorage] = WeakSet()

    def names_in(self, model: nn.Module) -> list[str]:
        return [name for name, weight in model.named_parameters() if self._are_random(weight)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in func.tags or self._are_random(args)
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result):
            (self._random.add if is_random else self._random.discard)(storage)
        return result

    def _are_random(self, values: Any) -> bool:
        storages = _storages(values)
        return bool(storages) and all(storage in self._random for storage in storages)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if type(value) in (Tensor, nn.Parameter))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
