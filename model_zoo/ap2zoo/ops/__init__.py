"""Importing this package fills the rule table."""

from ap2zoo.ops import (  # noqa: F401
    activations,
    affine,
    arithmetic,
    categorical,
    maxout,
    noise,
    opaque,
    pooling,
    programs,
    shapes,
)
from ap2zoo.ops.table import RULES

__all__ = ["RULES"]
