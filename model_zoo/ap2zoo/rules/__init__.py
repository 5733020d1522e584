"""Importing this package fills the rule table."""

from ap2zoo.rules import activations, affine, noise, pooling, shapes  # noqa: F401
from ap2zoo.rules.table import RULES

__all__ = ["RULES"]
