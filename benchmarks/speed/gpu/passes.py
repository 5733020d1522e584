"""Passes on the GPU with no server: the targets, batches of random sizes, memory, backbones and each step."""

import os
import subprocess
import sys
import time

import click
import numpy as np

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.bundle.manifest import ROUNDING
from ap2serve.inference.bench import measure
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from benchmarks.speed import bundles
from benchmarks.speed.gpu.machine import DEVICE, TOLERANCE, difference, memory_mb, zoo
from benchmarks.speed.report import fallbacks, print_header, print_row, verdict

MOST_TIMES_AP1 = {"built-in": 2.0, "all-cnn": 1.6}  # at batch 64
STEPS = ["", "graphs", "tf32", "graphs,tf32", "no-buckets", "no-kernels"]


@click.group()
def main():
    pass


def loaded(bundle):
    """A slower setup is never timed in the place of the one that was asked for."""
    with fallbacks() as warnings:
        runtime = Runtime(bundle, choose_device(DEVICE))
    if warnings:
        sys.exit("\n".join(warnings))
    return runtime


def untrained(name):
    if name != "built-in" and not any((bundles.FOLDER / name).glob("*/manifest.json")):
        bundles.export(name)
    return bundles.open_bundle(name)


def inputs_for(bundle, count):
    preprocessing = bundle.manifest.preprocessing
    shape = (count, *preprocessing.input_shape)
    return preprocessing.normalise(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def milliseconds(runtime, batch, methods=("ap2", "mc-100"), rounds=9):
    return {cost.method: cost.median_ms for cost in measure(runtime, methods, batch, rounds)}


@main.command()
@click.argument("names", nargs=-1)
def targets(names):
    """A missed target is a finding, and no failure."""
    for name in names or MOST_TIMES_AP1:
        runtime = loaded(untrained(name))
        one, many = milliseconds(runtime, 1), milliseconds(runtime, 64)
        print_header(name, "measured", "target", "")
        for batch, times in ((1, one), (64, many)):
            print_row(
                f"ms at batch {batch}", ", ".join(f"{key} {ms:.3g}" for key, ms in times.items()), "", ""
            )
        ratio, most = many["ap2"] / many["ap1"], MOST_TIMES_AP1[name]
        print_row("ap2 / ap1 at batch 64", f"{ratio:.2f}", f"at most {most}", verdict(ratio <= most))
        ratio = many["mc-100"] / many["ap2"]
        print_row("mc-100 / ap2 at batch 64", f"{ratio:.1f}", "at least 40", verdict(ratio >= 40))
        if name == "all-cnn":
            print_row(
                "ap2 ms at batch 1", f"{one['ap2']:.3f}", "at most 0.5 on an H100", verdict(one["ap2"] <= 0.5)
            )
        print()


@main.command()
@click.option("--count", default=300)
def batches(count):
    """A new size must be no slower than a known one, and an image's answer the same in any batch."""
    print_header("model", "batches of 1 to 128", "median ms", "slowest ms", "largest change", "at most 1e-5")
    passed = True
    for name, version in zoo().items():
        runtime = loaded(bundle := open_bundle(version))
        inputs = inputs_for(bundle, 128)
        expected, times, change = runtime.run(inputs, "ap2").probabilities, [], 0.0
        for size in np.random.default_rng(0).integers(1, 129, count):
            start = time.perf_counter()
            found = runtime.run(inputs[-size:], "ap2").probabilities
            times.append(1000 * (time.perf_counter() - start))
            change = max(change, difference(found, expected[-size:]))
        passed &= (met := change <= 1e-5)
        print_row(name, count, f"{np.median(times):.2f}", f"{max(times):.2f}", f"{change:.1e}", verdict(met))
    sys.exit(not passed)


@main.command()
def memory():
    print_header("after", "MB of the GPU in use, beyond an empty CUDA context")
    before, runtimes = memory_mb()[0], []

    def note(event):
        print_row(event, f"{memory_mb()[0] - before:,.0f}")

    choose_device(DEVICE)
    note("the probe")
    for name, version in zoo().items():
        runtimes.append(loaded(bundle := open_bundle(version)))
        note(f"loading {name}")
        for method in ("ap2", "mc-100"):
            runtimes[-1].run(inputs_for(bundle, 128), method)
        note("its ap2 and mc-100 on 128 images")


@main.command()
@click.argument("name")
@click.option("--batch", default=64)
def backbone(name, batch):
    """resnet-50 with a posterior, or dinov2-small with dropout in its head, in float32 and in float16."""
    folder = bundles.FOLDER / name
    if not any(folder.glob("float16/*/manifest.json")):
        from benchmarks.speed.gpu.backbones import MODELS, export  # needs torch

        export(*MODELS[name], folder)
    print_header("precision", "batch", "ap1 ms", "ap2 ms", "mc-100 ms")
    times, notes, passed = {}, [], True
    for precision in ("float32", "float16"):
        bundle, start = open_bundle(resolve(folder / precision)), time.perf_counter()
        runtime = loaded(bundle)
        seconds = time.perf_counter() - start
        for size in (1, batch):
            times[precision] = milliseconds(runtime, size, rounds=5)
            print_row(precision, size, *(f"{ms:.3g}" for ms in times[precision].values()))
        inputs, on_cpu = inputs_for(bundle, 3), Runtime(bundle, choose_device("cpu"))
        found = runtime.run(inputs, "ap2").logit_means
        error = difference(found, on_cpu.run(inputs, "ap2").logit_means)
        change = difference(found[:1], runtime.run(inputs[:1], "ap2").logit_means)
        passed &= (met := max(error, change) <= TOLERANCE * ROUNDING[precision])
        notes.append(
            f"{precision} loaded in {seconds:.1f} s. Its logits are within {error:.1e} of the CPU's, and within "
            f"{change:.1e} in another batch: {verdict(met)}."
        )
    ratio = times["float16"]["ap2"] / times["float32"]["ap1"]
    target = f" The target is at most 0.6: {verdict(ratio <= 0.6)}." * (name == "resnet-50")
    print(
        "", *notes, f"At batch {batch}, ap2 in float16 takes {ratio:.2f} of ap1 in float32.{target}", sep="\n"
    )
    if DEVICE != "cpu":
        print(f"{memory_mb()[0]:,.0f} MB of the GPU are in use.")
    sys.exit(not passed)


@main.command()
def steps():
    """Each in a process of its own, since a failed capture can leave CUDA unusable."""
    print_header(
        "AP2_GPU_STEPS",
        "model",
        "ap2 ms, batch 1",
        "batch 64",
        "ap2 / ap1, batch 64",
        "difference from the CPU",
    )
    command = [sys.executable, "-m", __spec__.name, "one-step"]
    sys.exit(any([subprocess.call(command, env=os.environ | {"AP2_GPU_STEPS": one}) for one in STEPS]))  # noqa: C419


@main.command(hidden=True)
def one_step():
    for name in MOST_TIMES_AP1:
        if name != "built-in" and not (bundles.FOLDER / name).exists():
            continue
        runtime = loaded(bundle := bundles.open_bundle(name))
        one, many = (milliseconds(runtime, batch, ["ap2"], 5) for batch in (1, 64))
        inputs, on_cpu = inputs_for(bundle, 5), Runtime(bundle, choose_device("cpu"))
        pairs = (
            [each.run(inputs, method).probabilities for each in (runtime, on_cpu)]
            for method in ("ap2", "mc-10")
        )
        figures = one["ap2"], many["ap2"], many["ap2"] / many["ap1"], max(difference(*pair) for pair in pairs)
        print_row(os.environ["AP2_GPU_STEPS"] or "unset", name, *(f"{figure:.3g}" for figure in figures))
        if figures[-1] > TOLERANCE * (30 if "tf32" in os.environ["AP2_GPU_STEPS"] else 1):
            sys.exit("That is too far from the CPU.")


if __name__ == "__main__":
    main()
