"""Regression: from a table, or from a module, to a bundle that gives a mean, a variance and an interval."""
