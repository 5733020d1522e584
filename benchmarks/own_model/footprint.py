"""Memory and the cost of comparing, for bundles of real backbones. The arguments are their folders."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

from ap2serve import Predictor
from ap2serve.format.bundle import WEIGHTS, resolve
from ap2serve.inference.bench import interleaved_medians

REQUESTS = {"ap2": {}, "ap1": {"method": "ap1"}, "compare": {"compare": "ap1,mc-100"}}


def measure(bundle, rounds=3):
    predictor = Predictor.load(bundle, device="cpu", threads=1)
    picture = np.random.default_rng(0).integers(256, size=(375, 500, 3), dtype=np.uint8)
    jobs = {name: partial(predictor.predict, picture, **options) for name, options in REQUESTS.items()}
    seconds = interleaved_medians(jobs, rounds)
    weights = (resolve(bundle) / WEIGHTS).stat().st_size / 1e6
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6
    return {
        "bundle": resolve(bundle).parent.name,
        "weights MB": round(weights),
        "resident MB": round(resident),
        "2 x weights + 200": round(2 * weights + 200),
        "peak MB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
        "ap1 ms": round(seconds["ap1"] * 1000, 1),
        "ap2 / ap1": round(seconds["ap2"] / seconds["ap1"], 3),
        "compare / ap2": round(seconds["compare"] / seconds["ap2"], 2),
    }


if __name__ == "__main__":
    # A process for each, so that none inherits another's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print(tabulate(list(pool.map(measure, sys.argv[1:])), "keys", "github"))
