"""The cost of ap2 in plain passes, against its targets."""

from functools import partial

import click

from ap2serve import tasks
from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.inference.bench import interleaved_medians, measure
from ap2serve.inference.runtime import Runtime
from benchmarks.speed.bundles import open_bundle
from benchmarks.speed.report import print_hardware, print_header, print_row, verdict

# At batch 1 and at batch 32.
ZOO_TARGETS = {"fashion-mnist": (1.5, 1.3), "cifar10": (None, 1.25), "mnist": (None, 1.8)}
TARGETS = ZOO_TARGETS | {"built-in-exact": (2.2, 2.2), "all-cnn": (1.3, 1.3), "all-cnn-exact": (2.1, 2.1)}


@click.command()
@click.option("--threads", default=1)
@click.option("--rounds", default=41)
@click.option("--zoo", is_flag=True, help="Time only the built-in models, which need no export.")
def main(threads, rounds, zoo):
    device = choose_device("cpu", threads)
    print_hardware()
    print_header("model", "batch", "ap1 ms", "ap2 ms", "ap2 / ap1", "target", "")
    for name, targets in (ZOO_TARGETS if zoo else TARGETS).items():
        bundle = tasks.open_bundle(resolve(name)) if name in ZOO_TARGETS else open_bundle(name)
        runtime = Runtime(bundle, device)
        for batch, target in zip((1, 32), targets, strict=True):
            slow = batch > 1 and name.startswith("all-cnn")
            ap1, ap2 = measure(runtime, ["ap2"], batch, max(rounds // 4, 1) if slow else rounds)
            figures = f"{ap1.median_ms:.3g}", f"{ap2.median_ms:.3g}", f"{ap2.times_ap1:.2f}"
            judged = (target, verdict(ap2.times_ap1 <= target)) if target else ("", "")
            print_row(name, batch, *figures, *judged)

    print()
    print_header("ap2 / ap1 at batch 1", "ONNX functions", f"{runtime.kernels} kernels, blocked")
    for name in ["built-in"] if zoo else ["built-in", "all-cnn"]:
        native, functions = (Runtime(open_bundle(name), device, native=flag) for flag in (True, False))
        inputs = native.task.made_up_inputs(1)
        jobs = {"ap1": (native, "ap1"), "functions": (functions, "ap2"), "native": (native, "ap2")}
        times = interleaved_medians(
            {job: partial(runtime.run, inputs, method) for job, (runtime, method) in jobs.items()}, rounds
        )
        print_row(name, *(f"{times[job] / times['ap1']:.2f}" for job in ("functions", "native")))


if __name__ == "__main__":
    main()
