"""A loaded bundle, and its answers to a batch. The server, the commands and the Python classes all go through here."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.backend.devices import Device
from ap2serve.bundle.files import Bundle
from ap2serve.inference.options import Options
from ap2serve.inference.runtime import Batch, Runtime
from ap2serve.inference.task import Columns, joined

_BYTES = attrgetter("nbytes")


@dataclass(frozen=True, slots=True)
class Answers:
    columns: dict[str, Columns]  # by method
    timings_ms: dict[str, float]

    @property
    def size_bytes(self) -> int:
        return sum(sum(map(_BYTES, columns.values())) for columns in self.columns.values())

    def rows(self, start: int, stop: int) -> "Answers":
        columns = {m: {f: rows[start:stop] for f, rows in c.items()} for m, c in self.columns.items()}
        return Answers(columns, self.timings_ms)

    def reviewed(self, reasons: Sequence[str | None]) -> "Answers":
        """An input that has a reason for a review is accepted by no method. It keeps a reason that it had."""
        if not any(reasons):
            return self
        columns = {method: dict(fields) for method, fields in self.columns.items()}
        for fields in columns.values():
            given = [old or new for old, new in zip(fields["review_reason"], reasons, strict=True)]
            fields["review_reason"] = np.array(given, object)
            if "decision" in fields:
                fields["decision"] = np.where(list(map(bool, given)), "review", fields["decision"])
        return Answers(columns, self.timings_ms)

    @staticmethod
    def joined(parts: Sequence["Answers"]) -> "Answers":
        if len(parts) == 1:
            return parts[0]
        columns = {method: joined([part.columns[method] for part in parts]) for method in parts[0].columns}
        return Answers(columns, {method: sum(p.timings_ms[method] for p in parts) for method in columns})


class Model:
    """Requests find it by `name`, which is the manifest's unless another is given, and `version`."""

    def __init__(
        self, bundle: Bundle, device: Device, name: str | None = None, *, lazy: bool = False
    ) -> None:
        if name:
            bundle = bundle.amended(name=name)
        self.runtime: Runtime = Runtime(bundle, device, lazy=lazy)
        self.task, self.manifest = self.runtime.task, bundle.manifest
        self.name: str = bundle.manifest.name
        self.version: int = bundle.manifest.version
        # Of the other files alone, so that it outlasts a release that reads more into a manifest.
        self.digest = sha256(repr(sorted(self.manifest.checksums.items())).encode()).hexdigest()
        self.samples = bundle.samples()

    def answer(
        self, inputs: NDArray[Any], options: Options, cancelled: Callable[[], bool] | None = None
    ) -> Answers:
        """Runs every method in `options` on one batch."""
        task, runtime = self.task, self.runtime
        batch, scores = Batch(task.network_input(inputs)), {}
        timings_ms: dict[str, float] = {}
        for method in options.methods:
            # Loading is not timed. The stem is, for each method that needs it, though it runs only once.
            session = runtime.load(task.graph(method, options.calibration, options.input_variance))
            start = time.perf_counter() - (batch.stem_s or 0) * runtime.needs_stem(session)
            scores[method] = runtime.run(
                batch,
                method,
                calibration=options.calibration,
                input_variance=options.input_variance,
                seed=options.seed or 0,
                cancelled=cancelled,
            )
            timings_ms[method] = (time.perf_counter() - start) * 1000
        scores = task.complete(scores, options, partial(runtime.run, batch))
        return Answers(
            {method: task.columns(one, method, options) for method, one in scores.items()}, timings_ms
        )
