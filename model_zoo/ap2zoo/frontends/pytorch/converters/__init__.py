"""What each ATen op becomes in a `Network`. Importing this package fills the table."""

from ap2zoo.frontends.pytorch.converters import (  # noqa: F401
    activations,
    arithmetic,
    categorical,
    layers,
    noise,
    pooling,
    shapes,
)
from ap2zoo.frontends.pytorch.converters.table import CONVERTERS, convert

__all__ = ["CONVERTERS", "convert"]
