"""Runs a method over a whole data set."""

from collections.abc import Mapping, Sequence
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
    return score_together(runtime, data, [(method, options)])[0]


def score_together(
    runtime: ImageRuntime, data: Pixels, runs: Sequence[tuple[str, Mapping[str, Any]]]
) -> list[Scores]:
    """Each method with its options. A backbone that they share runs once for them all."""

    def run(rows: slice) -> dict[tuple[int, str], Floats]:
        batch = Batch(runtime.task.network_input(data.values[rows]))
        scores = enumerate(vars(runtime.run(batch, method, **options)) for method, options in runs)
        return {(at, field): x for at, own in scores for field, x in own.items() if x is not None}

    found = in_batches(run, len(data), "Scoring", _BATCH).items()
    return [Scores(**{field: x.numpy() for (i, field), x in found if i == at}) for at in range(len(runs))]
