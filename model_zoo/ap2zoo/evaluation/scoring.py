"""Runs a method over a whole data set."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from tqdm import tqdm

from ap2serve.internal import Floats, ImageManifest, Runtime, Scores, concatenate
from ap2zoo.data.images import Pixels

_BATCH = 32

ImageRuntime = Runtime[ImageManifest, Scores]
# From probabilities and labels to measures by name, with `accuracy`, `nll` and `ece` among them.
Quality = Callable[[Floats, NDArray[Any]], dict[str, float]]


def score(runtime: ImageRuntime, data: Pixels, method: str, **options: Any) -> Scores:
    """`options` are those of `Runtime.run`."""
    batches = data.inputs(runtime.manifest.preprocessing, _BATCH)
    progress = tqdm(batches, method, -(-len(data) // _BATCH), leave=False, disable=None, delay=2)
    return concatenate([runtime.run(inputs, method, **options) for inputs in progress])
