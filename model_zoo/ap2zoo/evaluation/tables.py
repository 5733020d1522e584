"""A comparison as rows of text, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tabulate import tabulate

from ap2zoo.evaluation.comparison import Comparison

Measures = Mapping[str, tuple[str, str]]  # key -> its heading and its format

_DISTANCES = {"kl": "KL divergence", "std": "standard deviations", "mutual_information": "mutual information"}


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header

    def __str__(self) -> str:
        return f"{self.title}\n{tabulate(self.rows, tablefmt='plain', disable_numparse=True)}"


def headings(measures: Measures) -> list[str]:
    return [heading for heading, _ in measures.values()]


def cells(measures: Measures, found: Mapping[str, Any]) -> list[str]:
    return [
        "-" if found.get(key) is None else format(found[key], form) for key, (_, form) in measures.items()
    ]


def tables(
    comparison: Comparison, measures: Measures, coverage: float, reference_samples: int
) -> list[Table]:
    measures = {**measures, "ms_per_image": ("ms/image", ".3f")}
    rows = [["method", *headings(measures)]]
    rows += [[name, *cells(measures, found)] for name, found in comparison.quality.items()]
    result = [Table(f"Quality on {len(comparison.labels)} images, with sets at coverage {coverage}", rows)]
    if comparison.reference is not None:
        rows = [["method", *_DISTANCES.values()]]
        for name, distances in comparison.distances.items():
            rows.append([name, *(str(distances.get(key, "-")) for key in _DISTANCES)])
        title = f"Distance from mc-{reference_samples} on {len(comparison.reference.entropy)} images"
        result.append(Table(f"{title}, and how many samples would be as close", rows))
    return result
