"""`ap2zoo.export_regression`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import nn
from torch.overrides import TorchFunctionMode

from ap2serve.errors import DataError, OptionError, first_problem
from ap2serve.inference.options import SEED_LIMIT
from ap2serve.inference.runtime import relative_error
from ap2serve.promises.scores import Floats
from ap2serve.tables.cells import read_rows
from ap2serve.tables.columns import Column
from ap2serve.text import counted, listed
from ap2zoo.data.options import DataOptions
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.agreement import TOLERANCE, own_scores
from ap2zoo.frontends.pytorch.capture import private_copy
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.anatomy import noise_sources
from ap2zoo.ir.network import Network
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish.writing import check_writable, write_bundle
from ap2zoo.tables.reading import labelled_rows
from ap2zoo.tables.regression import ap1_outputs, calibrated_bundle
from ap2zoo.tables.rows import Rows, Schema
from ap2zoo.terminal import printing

_COMPARED_ROWS = 32
_SQUEEZES = ("squeeze", "view", "reshape", "flatten", "ravel", "__getitem__")

_Levels = float | Sequence[float]


def export_regression(
    model: nn.Module,
    out: str | Path,
    *,
    inputs: Sequence[str],
    targets: Sequence[str],
    calibration_data: Any,
    mean: _Levels = 0.0,
    std: _Levels = 1.0,
    target_mean: _Levels = 0.0,
    target_std: _Levels = 1.0,
    seed: int = 0,
    data_options: DataOptions | None = None,
) -> Path:
    """Writes the model as the next version in the folder `out`, prints what it found, and returns the version.

    The model takes (row − mean) / std and gives (target − target_mean) / target_std, in the order of `inputs` and
    `targets`. `calibration_data` was not trained on: a CSV's path, or columns by name, as in a dict or a data frame.
    Of `data_options`, a table uses `encoding` and `total_rows`.
    """
    columns = Schema(
        _columns("inputs", inputs, mean, std), _columns("targets", targets, target_mean, target_std)
    )
    if repeated := [name for name, count in Counter([*inputs, *targets]).items() if count > 1]:
        raise OptionError(f"Several columns are called {listed(repeated)}. Give each a name of its own.")
    if not 0 <= seed < SEED_LIMIT:
        raise OptionError("seed must be a whole number from 0 to below 2⁵³.")
    folder = Path(out).expanduser()
    with printing(err=False):
        rows = _rows(calibration_data, columns, data_options or DataOptions())
        columns = Schema(
            _with_truths(columns.inputs, rows.inputs), _with_truths(columns.targets, rows.targets)
        )
        network = simplify(trace(_Unsqueezed(private_copy(model)), (len(inputs),)))
        _check(model, network, columns, rows)
        check_writable(folder)
        bundle = calibrated_bundle(folder, network, columns, rows, seed, {"model": type(model).__name__})
        return write_bundle(bundle, folder)


class _Unsqueezed(nn.Module):
    """Many models end by squeezing a single target's axis away, and a network's values all need one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        with _KeepLastAxis():
            return self.model(x)


class _KeepLastAxis(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _SQUEEZES and args and args[0].shape[1:] == (1,):
            return args[0] if result.ndim == 1 else result
        return result


def _columns(role: str, names: Sequence[str], mean: _Levels, std: _Levels) -> list[Column]:
    if isinstance(names, str | set | frozenset | dict) or not len(names):
        raise OptionError(f"{role} must be a list of names, in the model's order.")
    try:
        means, stds = (np.broadcast_to(np.ravel(levels), len(names)).tolist() for levels in (mean, std))
        return [
            Column(name=name, mean=m, std=s, boolean=True)
            for name, m, s in zip(names, means, stds, strict=True)
        ]
    except ValidationError as error:
        field, _, message = first_problem(error)
        raise OptionError(f"A {field} of the {role} is wrong: {message}.") from error
    except ValueError as error:
        raise OptionError(f"Give the {role} one mean and std, or one for each ({len(names)}).") from error


def _rows(data: Any, columns: Schema, options: DataOptions) -> Rows:
    if isinstance(data, str | Path):
        return labelled_rows(data, columns, options)
    if not hasattr(data, "keys"):
        raise DataError(
            "calibration_data must be a CSV's path, or columns by name, as in a dict or data frame."
        )
    return Rows.of(read_rows(data, [*columns.inputs, *columns.targets]), len(columns.inputs))


def _with_truths(columns: list[Column], values: Floats) -> list[Column]:
    """True and False are read only where the calibration data has nothing but 0 and 1."""
    binary = [bool(np.isin(part, (0, 1)).all()) for part in values.T]
    return [
        column.model_copy(update={"boolean": is_so}) for column, is_so in zip(columns, binary, strict=True)
    ]


@torch.no_grad()
def _check(model: nn.Module, network: Network, columns: Schema, rows: Rows) -> None:
    (outputs,), named = network.output.shape, len(columns.targets)
    if outputs != named:
        raise ModelError(
            f"The model gives {counted(outputs, 'output')}, but "
            f"{counted(named, 'target is', 'targets are')} named. Name one for each."
        )
    if not noise_sources(network):
        raise ModelError(
            "The model has no dropout, so it has no variance to propagate. "
            "Insert some with ap2zoo.insert_dropout(model, 0.05), fine-tune, and export that copy."
        )
    inputs = columns.tensors(rows)[0][:_COMPARED_ROWS]
    gap = relative_error(ap1_outputs(network, inputs)["mean"].numpy(), own_scores(model, inputs).numpy())
    if not gap <= TOLERANCE:
        raise ModelError(
            f"Nothing was written, because the export is off by {gap:.2g} from the model in evaluation mode. The "
            "model must not end in a softmax, and may differ between train() and eval() only in dropout and batch norm."
        )
