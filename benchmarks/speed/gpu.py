"""Every GPU step against the GPU targets. It has not yet run on a GPU."""

import os
import subprocess

import click

from ap2serve.backend.devices import choose_device
from ap2serve.errors import Ap2Error
from ap2serve.inference.bench import measure
from ap2serve.inference.runtime import Runtime
from benchmarks.speed.bundles import open_bundle
from benchmarks.speed.report import fallbacks, print_hardware, print_header, print_row, verdict

STEPS = ["", "kernels", "buckets", "graphs", "kernels,graphs", "kernels,graphs,tf32"]
TARGETS = {"built-in": 2.0, "all-cnn": 1.6}  # ap2 / ap1 at batch 64


def measured(name, device, rounds):
    with fallbacks() as warnings:
        runtime = Runtime(open_bundle(name), device)
    _, single, sampled = measure(runtime, ["ap2", "mc-100"], 1, rounds)
    _, batched = measure(runtime, ["ap2"], 64, rounds)
    outcome = f"fell back: {warnings[0]}" if warnings else verdict(batched.times_ap1 <= TARGETS[name])
    figures = single.median_ms, sampled.median_ms, batched.median_ms, batched.times_ap1
    return *(f"{figure:.3g}" for figure in figures), outcome


@click.command()
@click.option("--device", default="cuda", help="cpu only tries this script out.")
@click.option("--rounds", default=21)
def main(device, rounds):
    device = choose_device(device)
    if device.name == "cuda":
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        print(subprocess.run(query, capture_output=True, text=True, check=True).stdout)
    print_hardware()
    print_header(
        "model",
        "steps",
        "ap2 ms, batch 1",
        "mc-100 ms, batch 1",
        "ap2 ms, batch 64",
        "ap2 / ap1, batch 64",
        "",
    )
    for name in TARGETS:
        for steps in STEPS if device.name == "cuda" else [""]:
            os.environ["AP2_GPU_STEPS"] = steps
            try:
                print_row(name, steps or "default", *measured(name, device, rounds))
            except Ap2Error as error:
                print_row(name, steps or "default", *[""] * 4, f"refused: {error}")


if __name__ == "__main__":
    main()
