"""Serving of regression bundles: rows of numbers in; a mean, a variance and an interval out."""
