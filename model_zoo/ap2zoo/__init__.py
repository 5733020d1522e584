"""Training, calibration and export: everything that needs torch."""

from ap2zoo.api import export
from ap2zoo.insertion import insert_dropout
from ap2zoo.regression.api import export_regression
from ap2zoo.tracing.user_rules import rule

__all__ = ["export", "export_regression", "insert_dropout", "rule"]
