"""What `ap2 train`, `ap2 calibrate` and `ap2 evaluate` do with a table."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from ap2serve.errors import DataError, OptionError
from ap2serve.format.bundle import Bundle
from ap2serve.inference.options import DEFAULT_COVERAGE
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks.regression import RegressionManifest
from ap2serve.text import printable, quoted
from ap2zoo.commands.common import Command
from ap2zoo.evaluation import tables
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.ir.storage import read_network
from ap2zoo.publish.writing import check_writable, write_bundle
from ap2zoo.regression.bundles import HIDDEN, calibrated_bundle, train_bundle
from ap2zoo.regression.evaluation import quality
from ap2zoo.regression.rows import Columns, Rows
from ap2zoo.regression.table import Table
from ap2zoo.regression.training import RATES

_MAX_LAYERS, _MAX_UNITS = 8, 4096
_MEASURES = {
    "rmse": ("RMSE", ".4g"),
    "log_likelihood": ("log-likelihood", ".3f"),
    "interval_coverage": ("interval coverage", ".2%"),
    "interval_width": ("interval width", ".4g"),
}


def table_options(command: Command) -> Command:
    """Those of `ap2 train`."""
    target = click.option(
        "--target",
        multiple=True,
        metavar="COLUMN",
        help="Regression: --data is a CSV table, and this column is predicted. Repeatable.",
    )
    ignore = click.option(
        "--ignore",
        multiple=True,
        metavar="COLUMN",
        help="With --target: a column that is no input. Repeatable.",
    )
    hidden = click.option(
        "--hidden",
        metavar="UNITS",
        default=",".join(map(str, HIDDEN)),
        help="With --target: each hidden layer's units, comma-separated.",
    )
    return target(ignore(hidden(command)))


def given_flags() -> dict[str, str]:
    """The options that the user set on the running command: name -> flag."""
    context = click.get_current_context()
    return {
        option.name: option.opts[0]
        for option in context.command.params
        if option.name and context.get_parameter_source(option.name) is not ParameterSource.DEFAULT
    }


def allow_only(*names: str) -> None:
    allowed = {"model", "data", "out", "threads", *names}
    if refused := [flag for name, flag in given_flags().items() if name not in allowed]:
        raise OptionError(f"{refused[0]} is for classifiers, and this is a regression. Leave it out.")


def train_table(
    data: str,
    out: Path,
    target: Sequence[str],
    ignore: Sequence[str],
    hidden: str,
    *,
    dropout: float,
    effort: float,
    seed: int,
) -> Path:
    if not target:
        raise OptionError("--hidden or --ignore makes this a regression, which needs --target COLUMN.")
    allow_only("target", "ignore", "hidden", "dropout", "effort", "seed")
    rates = [dropout] if "dropout" in given_flags() else RATES
    if not 0 < rates[0] < 1:
        raise OptionError("--dropout must be above 0 and below 1.")
    widths, table = _widths(hidden), Table(Path(data), target)
    targets = list(dict.fromkeys(map(table.name, target)))
    inputs = table.names_besides([*targets, *ignore])
    if not inputs:
        raise DataError(f"{data} has no column left to predict from.")
    rows = table.rows(inputs, targets, "To leave the whole column out, name it in --ignore.")
    check_writable(out)
    bundle = train_bundle(out, inputs, targets, rows, hidden=widths, rates=rates, effort=effort, seed=seed)
    return write_bundle(bundle, out)


def calibrate_table(bundle: Bundle, data: str, out: Path, seed: int) -> Path:
    allow_only("seed")
    manifest = bundle.manifest
    rows, columns = _rows_for(manifest, data), Columns(manifest.inputs, manifest.targets)
    check_writable(out)
    provenance = {**manifest.provenance, "recalibrated_from": f"{manifest.name}/{manifest.version}"}
    return write_bundle(calibrated_bundle(out, read_network(bundle), columns, rows, seed, provenance), out)


def evaluate_table(
    runtime: Runtime, data: str, variants: Sequence[Variant], coverage: float | None, form: str
) -> str:
    allow_only("methods", "coverage", "form", "device")
    if form == "html":
        raise OptionError("The HTML report is for classifiers. For a regression, use --format table or json.")
    manifest, rows = runtime.manifest, _rows_for(runtime.manifest, data)
    found = {}
    for variant in variants:
        fitted = variant.calibration == "full" and variant.method in manifest.calibration.conformal_scores
        found[str(variant)] = quality(runtime, rows, *variant, coverage if fitted else None)
    coverage = coverage or DEFAULT_COVERAGE
    if form == "json":
        model = f"{manifest.name}/{manifest.version}"
        return json.dumps(
            {"model": model, "rows": len(rows), "coverage": coverage, "methods": found}, indent=2
        )
    lines = [["method", "target", *(heading for heading, _ in _MEASURES.values())]]
    for method, by_target in found.items():
        for target, values in by_target.items():
            cells = (
                format(values[key], style) if key in values else "-" for key, (_, style) in _MEASURES.items()
            )
            lines.append([method, printable(target), *cells])
    return str(tables.Table(f"Quality on {len(rows)} rows, with intervals at coverage {coverage}", lines))


def _rows_for(manifest: RegressionManifest, data: str) -> Rows:
    inputs, targets = ([column.name for column in columns] for columns in (manifest.inputs, manifest.targets))
    return Table(Path(data), targets + inputs).rows(inputs, targets)


def _widths(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    widths = [int(word) if re.fullmatch("[0-9]{1,9}", word) else 0 for word in words]
    if not 0 < len(widths) <= _MAX_LAYERS or not all(0 < width <= _MAX_UNITS for width in widths):
        raise OptionError(
            f"--hidden takes up to {_MAX_LAYERS} numbers from 1 to {_MAX_UNITS}, such as 100,100, not {quoted(text)}."
        )
    return widths
