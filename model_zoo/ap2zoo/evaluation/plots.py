"""The report's figures."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ap2zoo.data.damage import CORRUPTIONS
from ap2zoo.evaluation.tables import Fields

_WIDTH = 10
_DIAGONAL = {"color": "0.5", "linestyle": "--", "linewidth": 0.8}


def _figure(height: float) -> Figure:
    return Figure((_WIDTH, height), layout="constrained")


def _colours(report: Fields) -> dict[str, str]:
    return {name: f"C{index}" for index, name in enumerate(report["methods"])}


def reliability(report: Fields) -> Figure:
    figure = _figure(2.7)
    panels = figure.subplots(1, len(report["methods"]), sharey=True, squeeze=False)[0]
    for panel, (name, bins) in zip(panels, report["reliability"].items(), strict=True):
        sizes, colour = 4 + 150 * np.sqrt(bins["share"]), _colours(report)[name]
        panel.plot([0, 1], [0, 1], **_DIAGONAL)
        panel.scatter(bins["confidence"], bins["accuracy"], sizes, colour, alpha=0.8, lw=0)
        panel.set(title=name, xlabel="confidence", aspect="equal", xlim=(0, 1.08), ylim=(-0.04, 1.08))
    panels[0].set_ylabel("accuracy")
    return figure


def acceptance(report: Fields) -> Figure:
    figure = _figure(3.2)
    panel, certified = figure.subplots(), report["advice"].get("acceptance", [])
    for name, curve in report["risk"].items():
        rates = np.minimum.accumulate(curve["errors"][::-1])[::-1]  # a rate takes the most that keeps it
        panel.step(rates, curve["answered"], _colours(report)[name], label=name, where="post", lw=1.2)
    if points := [(row["max_error"], row["accepted"]["value"]) for row in certified if row["accepted"]]:
        panel.plot(*zip(*points, strict=True), "ko", label="certified")
    panel.set(xlabel="error rate among the accepted images", ylabel="share accepted")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    panel.grid(alpha=0.3)
    panel.legend()
    return figure


def spread(report: Fields) -> Figure:
    figure, found = _figure(3.8), report["spread"]
    panels = figure.subplots(1, len(found), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (name, points) in zip(panels, found.items(), strict=True):
        panel.axline((0, 0), slope=1, **_DIAGONAL)
        panel.scatter(points["sampled"], points["one_pass"], 5, alpha=0.4, lw=0, rasterized=True)
        panel.set(title=name, xlabel="sampled standard deviation", aspect="equal")
    panels[0].set_ylabel("one-pass standard deviation")
    return figure


def corruptions(report: Fields) -> Figure:
    figure = _figure(8)
    measures = {"accuracy": "accuracy", "nll": "NLL", "ece": "ECE", "unfamiliar": "flagged unfamiliar"}
    grid = figure.subplots(len(measures), len(CORRUPTIONS), sharex="col", sharey="row", squeeze=False)
    for panels, (corruption, rows) in zip(grid.T, report["corruptions"].items(), strict=True):
        for panel, measure in zip(panels, measures, strict=True):
            for name, colour in _colours(report).items():
                points = [
                    (r["level"], r[measure]) for r in rows if r["variant"] == name and r[measure] is not None
                ]
                if points:
                    panel.plot(*zip(*points, strict=True), ".-", color=colour, label=name, linewidth=1.2)
            panel.grid(alpha=0.3)
        panels[0].set_title(corruption)
        panels[-1].set_xlabel(CORRUPTIONS[corruption][0])
    for panel, label in zip(grid[:, 0], measures.values(), strict=True):
        panel.set_ylabel(label)
    grid[0, 0].legend()
    return figure
