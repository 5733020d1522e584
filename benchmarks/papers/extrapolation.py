"""Gal and Ghahramani's extrapolating regression: what each model says beyond the years that it was trained on.

The data are Keeling and Whorf's weekly CO2 record of Mauna Loa (public domain), as the statsmodels package ships it.
"""

from datetime import date
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import click
import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from torch import nn

from ap2serve.backend.devices import choose_device
from ap2serve.inference.runtime import Runtime
from ap2serve.tables.columns import Column
from ap2serve.tables.regression import Gaussian
from ap2zoo.tables.perceptron import fit, perceptron
from ap2zoo.tables.regression import calibrated_bundle
from ap2zoo.tables.rows import Rows, Schema
from benchmarks.papers.runs import save_figure
from benchmarks.speed.report import print_header, print_row

LAST_SEEN_YEAR = 1980
HIDDEN, RATE, STEPS = (64, 64, 64), 0.1, 2000
SAMPLING = "mc-1000"


def read_record():
    try:
        file = distribution("statsmodels").locate_file("statsmodels/datasets/co2/co2.csv")
    except PackageNotFoundError:
        raise click.ClickException(
            "The data come with statsmodels: pip install --no-deps statsmodels"
        ) from None
    weeks = [line.split(",") for line in file.read_text().splitlines()[1:] if not line.endswith(",")]
    years = [[1958 + (date.fromisoformat(day) - date(1958, 1, 1)).days / 365.25] for day, _ in weeks]
    return Rows(np.array(years, np.float32), np.array([[float(ppm)] for _, ppm in weeks]))


def dropout_network(activation, training, held_out):
    columns = Schema.fitted([Column(name="year")], [Column(name="ppm")], training)
    network = fit(perceptron(1, HIDDEN, 1, 0, activation), *columns.tensors(training), RATE, STEPS, 0)
    return Runtime(calibrated_bundle(Path("co2"), network, columns, held_out, 0, {}), choose_device("cpu", 1))


def gaussian_process(training, years):
    """Its length scale and noise maximise the marginal likelihood, from a long and from a short start."""
    fits = [
        GaussianProcessRegressor(1.0 * RBF(length) + WhiteKernel(0.1), normalize_y=True).fit(
            training.inputs.astype(np.float64), training.targets[:, 0]
        )
        for length in (10.0, 0.3)
    ]
    best = max(fits, key=lambda process: process.log_marginal_likelihood_value_)
    mean, deviation = best.predict(years.astype(np.float64), return_std=True)
    return Gaussian(mean[:, None], deviation[:, None] ** 2)


def draw(axes, title, record, normal, one_pass=None):
    years = record.inputs[:, 0]
    axes.plot(years, record.targets[:, 0], color="0.55", linewidth=0.6, label="record")
    axes.plot(years, normal.mean[:, 0], color="C0", linewidth=1, label="mean")
    if normal.variance is not None:
        axes.fill_between(years, *band(normal).T, color="C0", alpha=0.2, linewidth=0, label="± 2 deviations")
    if one_pass is not None:
        axes.plot(years, band(one_pass), "C1--", linewidth=1, label=["the same by AP2", None])
    axes.axvline(LAST_SEEN_YEAR, color="black", linestyle=":", linewidth=0.8)
    axes.set_title(title, fontsize=10)


def band(normal):
    return normal.mean + np.array([-2, 2]) * np.sqrt(normal.variance)


def report(name, record, seen, normal):
    errors = np.abs(record.targets - normal.mean)[:, 0]
    spread = ["-"] * 3
    if normal.variance is not None:
        deviation = np.sqrt(normal.variance[:, 0])
        held = (errors <= 2 * deviation)[~seen].mean()
        spread = [f"{deviation[seen].mean():.1f}", f"{deviation[-52:].mean():.1f}", f"{held:.0%}"]
    print_row(name, *(f"{np.sqrt((errors[part] ** 2).mean()):.1f}" for part in (seen, ~seen)), *spread)


@click.command(help=__doc__)
def main():
    torch.set_num_threads(1)
    record = read_record()
    years, seen = record.inputs, record.inputs[:, 0] < LAST_SEEN_YEAR
    training, held_out = Rows(years[seen], record.targets[seen]).split(int(seen.sum()) // 4, 0)
    relu, tanh = (dropout_network(activation, training, held_out) for activation in (nn.ReLU, nn.Tanh))
    panels = {
        "Weight averaging (AP1), ReLU": [relu.run(years, "ap1")],
        "Gaussian process, squared exponential": [gaussian_process(training, years)],
        "MC dropout, ReLU": [relu.run(years, SAMPLING), relu.run(years, "ap2")],
        "MC dropout, tanh": [tanh.run(years, SAMPLING), tanh.run(years, "ap2")],
    }
    figure = Figure(figsize=(8, 5), layout="constrained")
    print_header(
        "ppm", "RMSE, seen", "RMSE, later", "deviation, seen", "deviation, last year", "later weeks in band"
    )
    for axes, (title, normals) in zip(
        figure.subplots(2, 2, sharex=True, sharey=True).flat, panels.items(), strict=True
    ):
        draw(axes, title, record, *normals)
        for name, normal in zip((title, title.replace("MC dropout", "AP2")), normals, strict=False):
            report(name, record, seen, normal)
    axes.legend(fontsize=8, loc="upper left")
    figure.supylabel("CO₂, ppm", fontsize=10)
    save_figure(figure, "extrapolation")


if __name__ == "__main__":
    main()
