"""Training, calibration and export: everything that needs torch."""
