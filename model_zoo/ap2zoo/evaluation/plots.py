"""The report's figures."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ap2zoo.evaluation import curves
from ap2zoo.evaluation.comparison import Comparison
from ap2zoo.evaluation.corruptions import CORRUPTIONS
from ap2zoo.evaluation.tables import Fields

_WIDTH = 10
_DIAGONAL = {"color": "0.5", "linestyle": "--", "linewidth": 0.8}


def _figure(height: float) -> Figure:
    return Figure((_WIDTH, height), layout="constrained")


def _colours(comparison: Comparison) -> dict[str, str]:
    return {name: f"C{index}" for index, name in enumerate(comparison.scores)}


def reliability(comparison: Comparison) -> Figure:
    figure = _figure(2.7)
    panels = figure.subplots(1, len(comparison.scores), sharey=True, squeeze=False)[0]
    for panel, (name, bins) in zip(panels, curves.reliability(comparison).items(), strict=True):
        sizes, colour = 4 + 150 * np.sqrt(bins["share"]), _colours(comparison)[name]
        panel.plot([0, 1], [0, 1], **_DIAGONAL)
        panel.scatter(bins["confidence"], bins["accuracy"], sizes, colour, alpha=0.8, lw=0)
        panel.set(title=name, xlabel="confidence", aspect="equal", xlim=(0, 1.08), ylim=(-0.04, 1.08))
    panels[0].set_ylabel("accuracy")
    return figure


def acceptance(comparison: Comparison, certified: list[Fields]) -> Figure:
    figure = _figure(3.2)
    panel = figure.subplots()
    for name, curve in curves.risk(comparison).items():
        rates = np.minimum.accumulate(curve["errors"][::-1])[::-1]  # a rate takes the most that keeps it
        panel.step(rates, curve["answered"], _colours(comparison)[name], label=name, where="post", lw=1.2)
    if points := [(row["max_error"], row["accepted"]["value"]) for row in certified if row["accepted"]]:
        panel.plot(*zip(*points, strict=True), "ko", label="certified")
    panel.set(xlabel="error rate among the accepted images", ylabel="share accepted")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    panel.grid(alpha=0.3)
    panel.legend()
    return figure


def spread(comparison: Comparison) -> Figure:
    figure = _figure(3.8)
    found = curves.spread(comparison)
    panels = figure.subplots(1, len(found), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (name, points) in zip(panels, found.items(), strict=True):
        panel.axline((0, 0), slope=1, **_DIAGONAL)
        panel.scatter(points["sampled"], points["one_pass"], 5, alpha=0.4, lw=0, rasterized=True)
        panel.set(title=name, xlabel="sampled standard deviation", aspect="equal")
    panels[0].set_ylabel("one-pass standard deviation")
    return figure


def corruptions(comparison: Comparison) -> Figure:
    figure = _figure(8)
    measures = {"accuracy": "accuracy", "nll": "NLL", "ece": "ECE", "unfamiliar": "flagged unfamiliar"}
    grid = figure.subplots(len(measures), len(CORRUPTIONS), sharex="col", sharey="row", squeeze=False)
    for panels, (corruption, rows) in zip(grid.T, comparison.corruptions.items(), strict=True):
        for panel, measure in zip(panels, measures, strict=True):
            for name, colour in _colours(comparison).items():
                points = [
                    (r["level"], r[measure]) for r in rows if r["variant"] == name and r[measure] is not None
                ]
                if points:
                    panel.plot(*zip(*points, strict=True), ".-", color=colour, label=name, linewidth=1.2)
            panel.grid(alpha=0.3)
        panels[0].set_title(corruption)
        panels[-1].set_xlabel(CORRUPTIONS[corruption].unit)
    for panel, label in zip(grid[:, 0], measures.values(), strict=True):
        panel.set_ylabel(label)
    grid[0, 0].legend()
    return figure
