"""A regression model's predictions in the caller's own process, with no server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ap2serve.backend.devices import choose_device
from ap2serve.errors import DataError
from ap2serve.format.bundle import RegressionBundle, resolve
from ap2serve.inference.options import parse_options
from ap2serve.regression.answers import answer_rows, check_regression_options
from ap2serve.regression.runtime import RegressionRuntime
from ap2serve.scores import Floats
from ap2serve.text import quoted


@dataclass(frozen=True, kw_only=True)
class RegressionReply:
    """The outputs of `/v2`, with None for those that it would leave out."""

    mean: Floats  # (rows, targets)
    variance: Floats | None = None  # (rows, targets)
    interval: Floats | None = None  # (rows, targets, 2)
    seed: int | None = None


class Regressor:
    """One regression model, ready to run. Make it with `Regressor.load`. Safe to share between threads."""

    def __init__(self, runtime: RegressionRuntime) -> None:
        self._runtime = runtime

    @classmethod
    def load(
        cls,
        model: str | Path,
        *,
        version: int | None = None,
        device: str = "auto",
        threads: int | None = None,
    ) -> Self:
        """`model` is the path of a bundle, or of a folder of its versions."""
        bundle = RegressionBundle.open(resolve(model, version))
        return cls(RegressionRuntime(bundle, choose_device(device, threads)))

    @property
    def inputs(self) -> list[str]:
        return [column.name for column in self._runtime.manifest.inputs]

    @property
    def targets(self) -> list[str]:
        return [column.name for column in self._runtime.manifest.targets]

    def predict(
        self,
        rows: Any,
        *,
        method: str = "ap2",
        calibration: str = "full",
        seed: int | None = None,
        coverage: float | None = None,
    ) -> RegressionReply:
        """`rows` are numbers in the order of `inputs`, or columns by name, as in a dict or a data frame."""
        given = {"method": method, "calibration": calibration, "seed": seed, "coverage": coverage}
        options = parse_options(given.items()).seeded()
        check_regression_options(self._runtime.manifest, options)
        answers = answer_rows(self._runtime, as_rows(rows, self.inputs, np.float32), options)
        return RegressionReply(**answers.columns[options.method], seed=options.seed)


def as_rows(rows: Any, names: Sequence[str], dtype: type[np.floating[Any]]) -> NDArray[Any]:
    """Finite numbers as (rows, columns). A flat list is one row, or one column if there is only one name."""
    by_name = hasattr(rows, "keys")
    if by_name and (missing := [name for name in names if name not in rows]):
        raise DataError(f"The column {quoted(missing[0])} is missing.", code="invalid_input")
    wanted = f"rows of {len(names)} numbers, for {', '.join(names)}"
    try:
        with np.errstate(over="ignore"):
            values = np.asarray([rows[name] for name in names] if by_name else rows, dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise DataError(f"Pass {wanted}: {error}", code="invalid_input") from error
    values = values.T if by_name else values
    if values.ndim < 2:
        values = values.reshape(-1, 1) if len(names) == 1 else values.reshape(1, -1)
    if values.shape[1:] != (len(names),) or not len(values):
        raise DataError(f"Pass {wanted}, not the shape {values.shape}.", code="invalid_input")
    finite = np.isfinite(values).all(1)
    if not finite.all():
        index = int(finite.argmin())
        raise DataError(f"Row {index} holds NaN or infinity.", code="invalid_input", index=index)
    return values
