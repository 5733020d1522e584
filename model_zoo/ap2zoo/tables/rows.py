"""Labelled rows, and the names and scales of their columns."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.errors import DataError
from ap2serve.promises.scores import Floats
from ap2serve.tables.columns import Column, standardise
from ap2serve.text import counted

log = logging.getLogger(__name__)

_FLOAT32_STEP = float(np.finfo(np.float32).eps)
_WIDEST_SPAN = 1e15


@dataclass(frozen=True)
class Rows:
    """As codes: see `ap2serve.tables.columns`. Inputs are rounded to float32, as those of a request are."""

    inputs: NDArray[np.float32]  # (rows, inputs)
    targets: Floats  # (rows, targets)

    @classmethod
    def of(cls, codes: Floats, inputs: int) -> "Rows":
        """The targets follow so many inputs."""
        return cls(codes[:, :inputs].astype(np.float32), codes[:, inputs:])

    def __len__(self) -> int:
        return len(self.inputs)

    def split(self, count: int, seed: int) -> tuple["Rows", "Rows"]:
        """The rest, and `count` rows chosen at random."""
        chosen, rest = np.split(np.random.default_rng(seed).permutation(len(self)), [count])
        return Rows(self.inputs[rest], self.targets[rest]), Rows(self.inputs[chosen], self.targets[chosen])

    def require(self, least: int, purpose: str) -> None:
        if len(self) < least:
            verb = "is" if len(self) == 1 else "are"
            raise DataError(
                f"{purpose} needs at least {counted(least, 'row')}, and there {verb} {len(self)}. Add more."
            )


class Schema(NamedTuple):
    inputs: list[Column]
    targets: list[Column]

    @classmethod
    def fitted(cls, inputs: Sequence[Column], targets: Sequence[Column], rows: Rows) -> "Schema":
        """Scales that give each column a mean of 0 and a deviation of 1 on these rows."""
        for target, values in zip(targets, rows.targets.T, strict=True):
            if not (span := np.ptp(values)):
                raise DataError(
                    f"The target {target.name!r} is {values[0]:g} in every row that is trained on."
                )
            if not 1 / _WIDEST_SPAN <= span <= _WIDEST_SPAN:
                raise DataError(
                    f"The target {target.name!r} spans {span:g}, so its variance does not fit float32. Change its unit."
                )
        return cls(list(map(_fitted, inputs, rows.inputs.T)), list(map(_fitted, targets, rows.targets.T)))

    def tensors(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Inputs and targets in the network's units."""
        inputs, targets = standardise(rows.inputs, self.inputs), standardise(rows.targets, self.targets)
        return torch.from_numpy(inputs), torch.from_numpy(targets)


def _fitted(column: Column, codes: Floats) -> Column:
    values = codes[~np.isnan(codes)]
    if column.categories or not len(values):
        return column
    if values.min() == values.max():
        if not column.may_be_empty:
            log.warning("The column %r is %g in every row that is trained on.", column.name, values[0])
        return column.model_copy(update={"mean": float(values[0])})
    mean, std = float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))
    if std < 100 * _FLOAT32_STEP * abs(mean):
        log.warning(
            "The column %r varies too little for float32's seven digits. Subtract an offset.", column.name
        )
    return column.model_copy(update={"mean": mean, "std": std})
