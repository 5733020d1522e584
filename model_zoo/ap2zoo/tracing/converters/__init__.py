"""What each ATen op becomes in a `Network`. Importing this package fills the table."""

from ap2zoo.tracing.converters import activations, arithmetic, layers, noise, pooling, shapes  # noqa: F401
from ap2zoo.tracing.converters.table import CONVERTERS, convert

__all__ = ["CONVERTERS", "convert"]
