"""Prints the coefficients of `rectify` in formulas.h, highest power first."""

import numpy as np
from numpy.polynomial import polynomial
from scipy.stats import norm

CUTOFF, DEGREE, POWER = 5.5, 7, 8


def fit(t, target, importance):
    """The polynomial whose 8th power has the least worst error, by Lawson's reweighting."""
    root = target ** (1 / POWER)
    sensitivity = importance * POWER * (target + 1e-7) ** (1 - 1 / POWER)
    weights = np.ones_like(t)
    for _ in range(60):
        coefficients = polynomial.polyfit(t, root, DEGREE, w=sensitivity * np.sqrt(weights))
        errors = sensitivity * np.abs(polynomial.polyval(t, coefficients) - root)
        weights = weights * errors / (weights @ errors) + 1e-12
    return ", ".join(f"{c:.9e}f" for c in coefficients[::-1])


t = np.linspace(0, CUTOFF, 2001)
print("tail:", fit(t, norm.sf(t), 1))
print("g:", fit(t, norm.pdf(t) - t * norm.sf(t), 1 + t))
