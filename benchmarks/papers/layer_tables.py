"""Per-layer diagnoses beside the paper's, at each weighted layer and at the average pooling."""

from collections import Counter

from benchmarks.speed.report import print_header, print_row

_COLUMNS = {"conv2d": "conv", "linear": "linear", "avg_pool2d": "average pool"}
# Rows as in _ROWS, each ending in its KL divergence. Table 1's first σ/σ* row lacks a cell, so none is placed.
PUBLISHED = {
    "Table 1, variance 0.0001": (
        "0.03 0.06 0.09 0.10 0.11 -",
        "0.02 0.84 1.20 1.16 1.25 0.00035",
        "0.02 0.29 0.37 0.36 0.39 0.000033",
        "- - - - - -",
    ),
    "Table 1, variance 0.01": (
        "0.3 0.58 0.79 0.86 0.92 -",
        "0.02 1.46 1.44 1.40 1.57 0.36",
        "0.02 0.65 0.61 0.67 0.72 0.05",
        "1.00 1.17 1.37 1.31 1.23 -",
    ),
    "Table 2": (
        "0.31 0.86 1.1 1.7 2.2 1.5 2 16 2.8 -",
        "0.02 0.07 0.17 0.19 0.25 0.22 0.21 0.17 0.38 0.11",
        "0.02 0.02 0.05 0.06 0.07 0.08 0.09 0.05 0.14 0.04",
        "1.00 0.88 0.90 0.84 0.77 0.82 0.88 0.69 0.45 -",
    ),
    "Table B.1": (
        "0.56 1.5 3.9 10 25 39 43 26 4.3 -",
        "0.00 0.21 0.96 0.43 0.71 0.79 0.37 0.26 0.97 0.06",
        "0.00 0.01 0.42 0.22 0.19 0.59 0.18 0.19 0.73 0.03",
        "1.00 0.93 1.21 1.00 0.88 1.02 0.97 1.00 0.73 -",
    ),
}
# title, a layer's field, the field of the KL divergence
_ROWS = (
    ("σ\\*", "sampled_std", None),
    ("AP1 mean error", "ap1_mean_error", "ap1_kl"),
    ("AP2 mean error", "ap2_mean_error", "ap2_kl"),
    ("AP2 σ/σ\\*", "ap2_std_factor", None),
)


def print_layers(title, diagnoses, convs_before_noise=0):
    """`diagnoses` holds one with the `printed` formulas and one with `ours`, as dictionaries."""
    print_header(title, *_names(diagnoses["printed"], convs_before_noise), "KL")
    for (name, *fields), published in zip(_ROWS, PUBLISHED[title], strict=True):
        pairs = zip(_cells(diagnoses["printed"], *fields), published.split(), strict=True)
        print_row(name, *(here if there == "-" else f"{here} ({there})" for here, there in pairs))
        if name.startswith("AP2"):
            print_row("the same, by our formulas", *_cells(diagnoses["ours"], *fields))
    print()


def _shown(diagnosis):
    return [layer for layer in diagnosis["layers"] if layer["op"] in _COLUMNS]


def _names(diagnosis, convs_before_noise):
    """Numbered from the input, though a diagnosis begins at the first layer that has noise."""
    counts = Counter(conv2d=convs_before_noise)
    for op in (layer["op"] for layer in _shown(diagnosis)):
        counts[op] += 1
        yield _COLUMNS[op] if op == "avg_pool2d" else f"{_COLUMNS[op]} {counts[op]}"


def _cells(diagnosis, field, divergence):
    cells = [f"{layer[field]:.2f}" for layer in _shown(diagnosis)]
    return [*cells, f"{diagnosis[divergence]:.2g}" if divergence else ""]
