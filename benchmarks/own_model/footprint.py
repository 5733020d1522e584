"""Memory and the cost of each method, on one thread. The arguments are the folders of bundles.

By default, they are the bundles that `make bench-posterior` or `make check-sources` has exported.
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
from tabulate import tabulate

from ap2serve import Predictor
from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import WEIGHTS, resolve
from ap2serve.inference import bench
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle


def measure(bundle, samples, rounds):
    predictor = Predictor.load(bundle, device="cpu", threads=1)
    picture = np.random.default_rng(0).integers(256, size=(375, 500, 3), dtype=np.uint8)
    alone = partial(predictor.predict, picture)
    alone(method="ap1", calibration="none", compare="ap2")
    seconds = bench.interleaved_medians(
        {"alone": alone, "compare": partial(alone, compare=f"ap1,mc-{samples}")}, rounds
    )
    weights = (resolve(bundle) / WEIGHTS).stat().st_size / 1e6
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    runtime = Runtime(open_bundle(resolve(bundle)), choose_device("cpu", 1))
    ap1, ap2 = bench.measure(runtime, ["ap2"], 1, rounds)
    return {
        "bundle": resolve(bundle).parent.name,
        "weights MB": round(weights),
        "resident MB": round(resident),
        "2 x weights + 200": round(2 * weights + 200),
        "peak MB": round(peak),
        "ap1 ms": round(ap1.median_ms, 1),
        "ap2 / ap1": round(ap2.times_ap1, 3),
        "compare / alone": round(seconds["compare"] / seconds["alone"], 2),
    }


@click.command()
@click.argument("bundles", nargs=-1)
@click.option("--samples", default=100, help="Of the mc-N that is compared.")
@click.option("--rounds", default=11)
def main(bundles, samples, rounds):
    bundles = bundles or sorted(Path("build/pretrained").glob("*/1"))
    # A process for each, so that none inherits another's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(partial(measure, samples=samples, rounds=rounds), bundles))
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
