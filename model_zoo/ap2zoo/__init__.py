"""Training, calibration and export: everything that needs torch."""

from ap2zoo.api import export

__all__ = ["export"]
