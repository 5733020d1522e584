"""What each method costs on this hardware."""

import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ap2serve.inference.runtime import Runtime
from ap2serve.methods import Method

# In each round a quick job repeats for this long, as it would in a busy server.
_TURN_S = 0.02


@dataclass(frozen=True)
class Cost:
    method: str
    batch: int
    median_ms: float
    images_per_s: float
    times_ap1: float


def interleaved_medians(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each job. They take turns, so that a change in the machine's speed hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for job in jobs.values():
        job()  # the first run of a shape allocates its memory
    for _ in range(rounds):
        for name, job in jobs.items():
            times[name].append(statistics.median(_turn(job)))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def measure(runtime: Runtime, methods: Sequence[str], batch: int, rounds: int) -> list[Cost]:
    """Times the span of `timings_ms`: from the input tensor to all of a method's numbers."""
    jobs = {method: _job(runtime, method, batch) for method in (Method.AP1, *methods)}
    medians = interleaved_medians(jobs, rounds)
    return [
        Cost(method, batch, seconds * 1000, batch / seconds, seconds / medians[Method.AP1])
        for method, seconds in medians.items()
    ]


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _job(runtime: Runtime, method: str, batch: int) -> Callable[[], object]:
    noise = runtime.task.plain_options(method).input_variance
    return partial(runtime.run, runtime.task.made_up_inputs(batch), method, input_variance=noise)


def _turn(job: Callable[[], object]) -> Iterator[float]:
    deadline = time.perf_counter() + _TURN_S
    while True:
        start = time.perf_counter()
        job()
        end = time.perf_counter()
        yield end - start
        if end > deadline:
            return
