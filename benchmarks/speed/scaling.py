"""Time and memory at ten and a hundred times the batch, the samples and the classes. Linux only."""

import re
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

from ap2serve.backend.devices import choose_device
from ap2serve.inference.bench import interleaved_medians
from ap2serve.inference.runtime import Runtime
from benchmarks.speed.bundles import open_bundle
from benchmarks.speed.report import print_hardware, print_header, print_row

# Each case is a bundle, a method and a batch.
SERIES = {
    "ap2, batch 32, 320, 3200": [("built-in", "ap2", batch) for batch in (32, 320, 3200)],
    "mc-10, batch 3, 30, 300": [("built-in", "mc-10", batch) for batch in (3, 30, 300)],
    "mc-N, N = 100, 1000, 10000": [("built-in", f"mc-{count}", 1) for count in (100, 1000, 10_000)],
    "ap2, batch 32, 10, 100, 1000 classes": [
        (name, "ap2", 32) for name in ("built-in", "100-classes", "1000-classes")
    ],
}


@cache
def runtime_of(name):
    return Runtime(open_bundle(name), choose_device("cpu", threads=1))


def job(name, method, batch):
    return partial(runtime_of(name).run, runtime_of(name).task.made_up_inputs(batch), method)


def peak_megabytes(case):
    """The peak resident memory of a fresh process while it runs the case, inputs and model included."""
    run = job(*case)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    run()
    run()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main():
    print_hardware()
    print_header("what grows", "ms", "growth at each step", "peak MB")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for title, cases in SERIES.items():
            times = list(interleaved_medians({case: job(*case) for case in cases}, rounds=3).values())
            print_row(
                title,
                ", ".join(f"{seconds * 1000:.0f}" for seconds in times),
                f"{times[1] / times[0]:.1f}, {times[2] / times[1]:.1f}",
                ", ".join(f"{peak:.0f}" for peak in fresh.map(peak_megabytes, cases)),
            )


if __name__ == "__main__":
    main()
