"""Runs a method over a whole data set."""

from collections.abc import Mapping
from typing import Any

from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.inference.runtime import Batch, Runtime
from ap2serve.promises.scores import Floats, Scores
from ap2zoo.calibration.batches import in_batches
from ap2zoo.data.images import Pixels

_BATCH = 32

ImageRuntime = Runtime[ImageManifest, Scores]


def score(runtime: ImageRuntime, data: Pixels, method: str, **options: Any) -> Scores:
    """`options` are those of `Runtime.run`."""
    return score_together(runtime, data, {method: options})[0]


def score_together(
    runtime: ImageRuntime, data: Pixels, methods: Mapping[str, Mapping[str, Any]]
) -> list[Scores]:
    """Each method with its options. A backbone that they share runs once for them all."""

    def run(rows: slice) -> dict[tuple[str, str], Floats]:
        batch = Batch(runtime.task.network_input(data.values[rows]))
        scores = {method: runtime.run(batch, method, **options) for method, options in methods.items()}
        return {(m, field): x for m in methods for field, x in vars(scores[m]).items() if x is not None}

    found = in_batches(run, len(data), next(iter(methods)), _BATCH)
    return [
        Scores(**{field: x.numpy() for (m, field), x in found.items() if m == method}) for method in methods
    ]
