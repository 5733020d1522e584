"""What `ap2 train` does with a table."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from ap2serve.errors import OptionError
from ap2serve.tables.table import CsvTable
from ap2serve.text import quoted
from ap2zoo.data.options import DataOptions
from ap2zoo.publish.writing import check_writable, write_bundle
from ap2zoo.tables.perceptron import HIDDEN, RATES, train_bundle
from ap2zoo.tables.reading import training_rows

_MAX_LAYERS, _MAX_UNITS = 8, 4096


def table_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those of `ap2 train`."""
    columns = partial(click.option, multiple=True, metavar="COLUMN")
    target = columns(
        "--target", help="Regression: --data is a CSV table, and this column is predicted. Repeatable."
    )
    ignore = columns("--ignore", help="With --target: a column that is no input. Repeatable.")
    category = columns(
        "--category",
        help="With --target: an input whose values are categories though they look like numbers. Repeatable.",
    )
    hidden = click.option(
        "--hidden",
        metavar="UNITS",
        default=",".join(map(str, HIDDEN)),
        help="With --target: each hidden layer's units, comma-separated.",
    )
    return target(ignore(category(hidden(command))))


def train_table(
    data: str,
    reading: DataOptions,
    out: Path,
    target: Sequence[str],
    ignore: Sequence[str],
    category: Sequence[str],
    hidden: str,
    *,
    dropout: float | None,
    effort: float,
    seed: int,
) -> Path:
    if not target:
        raise OptionError(
            "--hidden, --ignore or --category makes this a regression, which needs --target COLUMN."
        )
    rates = RATES if dropout is None else [dropout]
    if not 0 < rates[0] < 1:
        raise OptionError("--dropout must be above 0 and below 1.")
    widths, table = _widths(hidden), CsvTable(Path(data), target, reading.encoding)
    inputs, targets, rows = training_rows(table, target, ignore, category, reading.total_rows)
    check_writable(out)
    bundle = train_bundle(out, inputs, targets, rows, hidden=widths, rates=rates, effort=effort, seed=seed)
    return write_bundle(bundle, out)


def _widths(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    widths = [int(word) if re.fullmatch("[0-9]{1,9}", word) else 0 for word in words]
    if not 0 < len(widths) <= _MAX_LAYERS or not all(0 < width <= _MAX_UNITS for width in widths):
        raise OptionError(
            f"--hidden takes up to {_MAX_LAYERS} numbers from 1 to {_MAX_UNITS}, such as 100,100, not {quoted(text)}."
        )
    return widths
