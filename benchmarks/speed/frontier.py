"""Plots quality against cost for ap1, ap2 and mc-N, on the built-in model and its test images."""

import click
import numpy as np
from matplotlib.figure import Figure

from ap2serve.backend.devices import choose_device
from ap2serve.inference.bench import measure
from ap2serve.inference.runtime import Runtime
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.fidelity import errors
from ap2zoo.evaluation.scoring import score
from benchmarks.speed.bundles import open_bundle
from benchmarks.speed.report import print_header, print_row

SAMPLED = [f"mc-{count}" for count in (3, 10, 30, 100)]
PANELS = {"kl": "Probabilities: KL divergence", "std": "Their standard deviations: relative error"}


def draw(costs, distances, reference, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained", facecolor="white")
    figure.suptitle(f"Distance from {reference} against cost (lower left is better)")
    for axes, (kind, title) in zip(figure.subplots(1, 2, sharex=True), PANELS.items(), strict=True):
        for methods, colour in ((SAMPLED, "tab:blue"), (["ap1"], "tab:grey"), (["ap2"], "tab:red")):
            points = {
                name: (costs[name], distances[name][kind]) for name in methods if kind in distances[name]
            }
            axes.plot(*np.transpose(list(points.values())), "o-", color=colour)
            for name, point in points.items():
                axes.annotate(name, point, (6, 4), textcoords="offset points", color=colour)
        axes.set(xscale="log", yscale="log", title=title, xlabel="time, in plain passes")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}" if kind == "std" else "")
        axes.margins(0.15)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


@click.command()
@click.option("--images", default=300)
@click.option("--samples", default=1000, help="Of the reference.")
@click.option("--out", default="docs/quality-against-cost.png")
def main(images, samples, out):
    bundle = open_bundle("built-in")
    manifest = bundle.manifest
    timed = measure(Runtime(bundle, choose_device("cpu", threads=1)), ["ap2", *SAMPLED], batch=32, rounds=5)
    costs = {cost.method: cost.times_ap1 for cost in timed}

    runtime = Runtime(bundle, choose_device("cpu"))
    data = (
        open_data("fashion-mnist").test.take(np.arange(images)).load(manifest.preprocessing, manifest.classes)
    )
    reference = score(runtime, data, f"mc-{samples}", calibration="variance", seed=1)
    distances = {
        method: errors(score(runtime, data, method, calibration="variance", seed=seed), reference)
        for seed, method in enumerate(costs, start=2)
    }
    print_header("method", "plain passes", *PANELS.values())
    for method, found in distances.items():
        print_row(method, f"{costs[method]:.3g}", *(f"{found[k]:.2g}" if k in found else "" for k in PANELS))
    draw(costs, distances, f"mc-{samples}", out)


if __name__ == "__main__":
    main()
