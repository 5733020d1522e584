"""Prints the coefficients of `rectify` in formulas.h, highest power first."""

import numpy as np
from numpy.polynomial import polynomial
from scipy.stats import norm

t = np.linspace(0, 5.5, 2001)


def fit(target, degree, sensitivity):
    """The polynomial with the least worst weighted error, by Lawson's reweighting."""
    weights = np.ones_like(t)
    for _ in range(60):
        coefficients = polynomial.polyfit(t, target, degree, w=sensitivity * np.sqrt(weights))
        errors = sensitivity * np.abs(polynomial.polyval(t, coefficients) - target)
        weights = weights * errors / (weights @ errors) + 1e-12
    return ", ".join(f"{c:.9e}f" for c in coefficients[::-1])


g = norm.pdf(t) - t * norm.sf(t)
print("g:", fit(g ** (1 / 8), 7, (1 + t) * (g + 1e-7) ** (7 / 8)))
print("tail:", fit(norm.sf(t) / g, 5, g + 1e-8))
