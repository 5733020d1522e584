"""Regression on tables: reading labelled rows, training, calibration and export."""
