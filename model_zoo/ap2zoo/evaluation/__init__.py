"""Measuring a bundle: against labels, against sampling, and on corrupted images."""
