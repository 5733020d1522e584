"""A comparison as rows of text, for the terminal and the report."""

from typing import NamedTuple

from ap2zoo.evaluation.comparison import Comparison

_QUALITY = {
    "accuracy": ("accuracy", ".2%"),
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

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in self.rows)
        return "\n".join([self.title, *lines])


def tables(comparison: Comparison, coverage: float, reference_samples: int) -> list[Table]:
    rows = [["method", *(heading for heading, _ in _QUALITY.values())]]
    for name, found in comparison.quality.items():
        cells = (
            "-" if found[key] is None else format(found[key], style) for key, (_, style) in _QUALITY.items()
        )
        rows.append([name, *cells])
    result = [Table(f"Quality on {len(comparison.labels)} images, with sets at coverage {coverage}", rows)]
    if comparison.reference is not None:
        rows = [["method", *_DISTANCES.values()]]
        for name, distances in comparison.distances.items():
            rows.append([name, *(str(distances.get(key, "-")) for key in _DISTANCES)])
        title = f"Distance from mc-{reference_samples} on {len(comparison.reference.entropy)} images"
        result.append(Table(f"{title}, and how many samples would be as close", rows))
    return result
