"""Runs a method over a whole data set."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray
from tqdm import tqdm

from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.inference.runtime import Batch, Runtime
from ap2serve.promises.scores import Floats, Scores
from ap2serve.tasks.scores import concatenate
from ap2zoo.data.images import Pixels

_BATCH = 32

ImageRuntime = Runtime[ImageManifest, Scores]
# From probabilities and labels to measures by name, with `accuracy`, `nll` and `ece` among them.
Quality = Callable[[Floats, NDArray[Any]], dict[str, float]]


def score(runtime: ImageRuntime, data: Pixels, method: str, **options: Any) -> Scores:
    """`options` are those of `Runtime.run`."""
    return score_together(runtime, data, {method: options})[0]


def score_together(
    runtime: ImageRuntime, data: Pixels, methods: Mapping[str, Mapping[str, Any]]
) -> list[Scores]:
    """Each method with its options. A backbone that they share runs once for them all."""
    batches = map(Batch, data.inputs(runtime.manifest.preprocessing, _BATCH))
    progress = tqdm(batches, next(iter(methods)), -(-len(data) // _BATCH), leave=False, disable=None, delay=2)
    rows = [
        [runtime.run(batch, method, **options) for method, options in methods.items()] for batch in progress
    ]
    return [concatenate(list(column)) for column in zip(*rows, strict=True)]
