"""A made-up regression with known noise, and the small bundle that was trained on it."""

from pathlib import Path

import numpy as np

HOUSES = Path(__file__).parents[1] / "fixtures" / "regression-v1"
INPUTS, TARGETS = ["area", "rooms", "built"], ["price", "heating"]
NOISE = np.array([20_000.0, 0.5])  # standard deviations


def houses(count, seed):
    """Inputs and targets, in units that are far from 1."""
    random = np.random.default_rng(seed)
    area, rooms = random.uniform(30, 200, count).round(1), random.integers(1, 7, count)
    built = random.integers(1900, 2020, count)
    truth = np.stack([2000 * area + 3000 * np.abs(built - 1960), area / 20 + rooms / 2], 1)
    return np.stack([area, rooms, built], 1), (truth + random.normal(0, NOISE, truth.shape)).round(2)


def write_houses(path, count, seed):
    np.savetxt(
        path, np.hstack(houses(count, seed)), "%.10g", ",", header=",".join(INPUTS + TARGETS), comments=""
    )
    return path
