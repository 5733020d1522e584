"""What a posterior costs in NLL on test photos, against `ap1` with a temperature. Exits with 1 beyond 0.01."""

import sys

import click
import numpy as np
from tabulate import tabulate

from ap2serve import Predictor
from benchmarks.own_model import pretrained

ALLOWED_NATS = 0.01


def measure(name, data):
    case, predictor = pretrained.CASES[name], Predictor.load(pretrained.bundle(name, data))
    files, labels = pretrained.labelled_photos(name, data, case.test_photos, "test")
    answers = predictor.predict(files, compare="ap1,mc-100", seed=1).predictions
    found = {method: [answer.comparisons[method] for answer in answers] for method in ("ap1", "mc-100")}
    found["ap2"] = answers
    nll = {
        method: -np.log([answer.probabilities[label] for answer, label in zip(each, labels, strict=True)])
        for method, each in found.items()
    }
    excess = nll["ap2"] - nll["ap1"]
    return {
        "model": name,
        "calibration photos": case.calibration_photos,
        "test photos": len(files),
        "accuracy": np.mean([answer.class_index for answer in answers] == labels),
        **{f"NLL of {method}": values.mean() for method, values in nll.items()},
        "ap2 − ap1": excess.mean(),
        "its standard error": excess.std(ddof=1) / len(excess) ** 0.5,
    }


@click.command()
@pretrained.names_argument
@pretrained.data_option
def main(names, data):
    rows = [measure(name, data) for name in names or pretrained.CASES]
    print(tabulate(rows, "keys", "github", floatfmt=".4f"))
    sys.exit(any(row["ap2 − ap1"] > ALLOWED_NATS for row in rows))


if __name__ == "__main__":
    main()
