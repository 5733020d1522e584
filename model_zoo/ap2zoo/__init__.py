"""Training, calibration and export: everything that needs torch."""

from ap2zoo import ops  # noqa: F401  (fills the table of ops)
from ap2zoo.api import export
from ap2zoo.data.options import DataOptions
from ap2zoo.frontends.insertion import insert_dropout
from ap2zoo.frontends.pytorch.user_rules import rule
from ap2zoo.tables.export import export_regression

__all__ = ["DataOptions", "export", "export_regression", "insert_dropout", "rule"]
