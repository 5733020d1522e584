"""Calibration: first AP2 is matched to sampling, without labels; then each method is matched to labels."""
