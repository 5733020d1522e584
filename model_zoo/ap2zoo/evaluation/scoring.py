"""Runs a method over a whole data set."""

from typing import Any

from tqdm import tqdm

from ap2serve.inference.runtime import Runtime
from ap2serve.tasks.scores import Scores, concatenate
from ap2zoo.data.images import Pixels

_BATCH = 32


def score(runtime: Runtime, data: Pixels, method: str, **options: Any) -> Scores:
    """`options` are those of `Runtime.run`."""
    batches = data.inputs(runtime.manifest.preprocessing, _BATCH)
    progress = tqdm(batches, method, -(-len(data) // _BATCH), leave=False, disable=None, delay=2)
    return concatenate([runtime.run(inputs, method, **options) for inputs in progress])
