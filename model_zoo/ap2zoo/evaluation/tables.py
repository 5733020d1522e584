"""A report as rows of text, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from ap2serve.text import counted, printable
from ap2zoo.evaluation.fidelity import Distance
from ap2zoo.evaluation.intervals import span

Fields = dict[str, Any]  # plain values, as JSON holds them
Measures = Mapping[str, tuple[str, str]]  # key -> its heading and its format

_FEW_IMAGES = 2000  # up to here, the table of quality shows its intervals
_MEASURES = {
    "accuracy": ("accuracy", ".2%"),
    "f1": ("F1", ".4f"),
    "mean_average_precision": ("mAP", ".4f"),
    "nll": ("NLL", ".4f"),
    "brier": ("Brier", ".4f"),
    "ece": ("ECE", ".4f"),
    "risk_at_90": ("risk at 90%", ".2%"),
    "risk_at_80": ("risk at 80%", ".2%"),
    "set_coverage": ("set coverage", ".2%"),
    "set_size": ("set size", ".3f"),
    "ms_per_image": ("ms/image", ".3f"),
}
_DISTANCES = {"kl": "KL divergence", "std": "standard deviations", "mutual_information": "mutual information"}


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    note: str = ""
    pictures: Sequence[str] = ()  # data URLs, one for each row below the header; only HTML shows them

    def __str__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        body = tabulate(rows, tablefmt="plain", disable_numparse=True)
        return f"{self.title}\n{body}\n{self.note}".rstrip()


def headings(measures: Measures) -> list[str]:
    return [heading for heading, _ in measures.values()]


def cells(measures: Measures, found: Mapping[str, Any]) -> list[str]:
    return [
        "-" if found.get(key) is None else format(found[key], form) for key, (_, form) in measures.items()
    ]


def method_tables(report: Fields) -> list[Table]:
    methods, coverage = report["methods"], report["coverage"]
    measures = {key: measure for key, measure in _MEASURES.items() if key in next(iter(methods.values()))}
    if "f1" in measures:
        measures["accuracy"] = "all labels right", ".2%"
    rows = [["method", *headings(measures)]]
    for name, found in methods.items():
        rows.append([name, *cells(measures, found)])
        if report["images"] <= _FEW_IMAGES:
            spans = (span(found["intervals"].get(key), form) for key, (_, form) in measures.items())
            rows.append(["(95%)", *spans])
    sets = f", with sets at coverage {coverage}" if coverage else ""
    quality = Table(
        f"Quality on {counted(report['images'], 'image')}{sets}", rows, _quality_note(methods, coverage)
    )
    if not report["reference_images"]:
        return [quality]
    rows = [["method", *_DISTANCES.values()]]
    for name, found in report["distance_from_sampling"].items():
        rows.append([name, *(str(Distance(**found[key])) if key in found else "-" for key in _DISTANCES)])
    title = (
        f"Distance from mc-{report['reference_samples']} on {counted(report['reference_images'], 'image')}"
    )
    return [quality, Table(f"{title}, and how many samples would be as close", rows)]


def _quality_note(quality: Mapping[str, Mapping[str, Any]], coverage: float | None) -> str:
    lines = [
        "NLL and Brier are errors of the probabilities, and ECE is the gap between confidence and accuracy.",
        "Risk at 90% is the error rate among the most confident 90% of the images.",
    ]
    if any(":" in name for name in quality):
        lines.append(
            "A bare method is fully calibrated. With :variance it has no temperature, "
            "and with :none nothing is fitted."
        )
    held = {name: found["intervals"].get("set_coverage") for name, found in quality.items()}
    if short := [name for name, share in held.items() if share and coverage and share["high"] < coverage]:
        lines.append(
            f"The sets of {' and '.join(short)} fall short of a coverage of {coverage}. The calibration images "
            "were few, or unlike these, as when the classes are mixed in other shares. "
            "Run `ap2 calibrate` on others like these."
        )
    return "\n".join(lines)
