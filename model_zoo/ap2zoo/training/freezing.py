"""Which nodes are trained, and what the frozen ones feed them."""

import math
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from ap2serve.bundle.preprocessing import Preprocessing
from ap2zoo.data.images import disk_array
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_plain
from ap2zoo.training.recipe import Tune

_BATCH = 32
_MAX_BYTES_IN_MEMORY = 1 << 30

Augmentation = Callable[[NDArray[np.uint8]], NDArray[np.uint8]]


def trained_nodes(network: Network, tune: Tune, blocks: int = 0) -> set[str]:
    """The head is what follows the dropout.

    The last stage is what runs at the lowest resolution. A transformer has only one, so its last `blocks` count.
    """
    noisy = anatomy.noisy_nodes(network)
    if tune == "head" or anatomy.has_opaque_stem(network):
        return noisy
    if tune == "all":
        return {node.name for node in network.nodes}
    if anatomy.has_attention(network):
        return noisy | last_blocks(network, blocks)
    pixels = {at: math.prod(node.shape[1:]) for at, node in enumerate(network.nodes) if node.op == "conv2d"}
    smallest = min((at for at in pixels if pixels[at] > 1), key=pixels.__getitem__, default=0)
    return noisy | _from_block_of(network, smallest)


def last_blocks(network: Network, count: int) -> set[str]:
    """Of a transformer, and all that follows them."""
    attentions = [at for at, node in enumerate(network.nodes) if node.op == "attention"]
    return _from_block_of(network, attentions[-count:][0]) if count and attentions else set()


def _from_block_of(network: Network, start: int) -> set[str]:
    """Moves back to the start of this node's block, where one tensor carries everything."""
    while len(anatomy.read_by(network, names := {node.name for node in network.nodes[start:]})) > 1:
        start -= 1
    return names


def fast_layout(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def placed(values: NDArray[Any], device: str) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the steps that are queued there."""
    tensor = torch.from_numpy(values)
    return fast_layout(tensor if device == "cpu" else tensor.pin_memory().to(device, non_blocking=True))


@dataclass
class FeatureCache:
    """What the trained nodes read for each image. The frozen nodes run only once, if the disk has room."""

    network: Network
    trained: set[str]
    preprocessing: Preprocessing
    pixels: NDArray[np.uint8]
    device: str

    def __post_init__(self) -> None:
        self._frozen = {node.name for node in self.network.nodes} - self.trained
        self._names = anatomy.read_by(self.network, self.trained)

    def of(self, rows: NDArray[np.int64], augment: Augmentation | None = None) -> dict[str, Tensor]:
        """Augmented images differ each time, so the cache cannot serve them."""
        if augment or self._cache is None:
            return self._computed(augment(self.pixels[rows]) if augment else self.pixels[rows])
        return {name: placed(values[rows], self.device) for name, values in self._cache.items()}

    @torch.no_grad()
    def _computed(self, pixels: NDArray[np.uint8]) -> dict[str, Tensor]:
        inputs = placed(self.preprocessing.normalise(pixels), self.device)
        values = run_plain(self.network, {INPUT: inputs}, only=self._frozen)
        return {name: fast_layout(values[name]) for name in self._names}

    @cached_property
    def _cache(self) -> dict[str, NDArray[np.float32]] | None:
        shapes = {name: (len(self.pixels), *self.network.shape_of(name)) for name in self._names}
        size = 4 * sum(map(math.prod, shapes.values()))
        on_disk = size > _MAX_BYTES_IN_MEMORY
        if not self._frozen or (on_disk and size > shutil.disk_usage(tempfile.gettempdir()).free / 2):
            return None
        cache = {
            name: disk_array(shape, np.float32) if on_disk else np.empty(shape, np.float32)
            for name, shape in shapes.items()
        }
        for start in tqdm(
            range(0, len(self.pixels), _BATCH), "Running the frozen layers", leave=False, disable=None
        ):
            for name, values in self._computed(self.pixels[start : start + _BATCH]).items():
                cache[name][start : start + _BATCH] = values.cpu().numpy()
        return cache
