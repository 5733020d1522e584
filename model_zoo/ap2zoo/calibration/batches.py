"""Runs a job over many rows, a batch at a time."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

_Key = TypeVar("_Key")


@torch.no_grad()
def in_batches(
    job: Callable[[slice], Mapping[_Key, Tensor | NDArray[Any]]], count: int, title: str, size: int = 8
) -> dict[_Key, Tensor]:
    """Fills the results in place. Joining them afterwards would hold each twice, and pin small blocks in the heap."""
    found: dict[_Key, Tensor] = {}
    for start in tqdm(range(0, count, size), title, leave=False, disable=None, delay=1):
        rows = slice(start, min(start + size, count))
        for key, values in job(rows).items():
            part = torch.as_tensor(values)
            if key not in found:
                found[key] = part.new_empty(count, *part.shape[1:])
            found[key][rows] = part
    return found
