"""Results that are saved as they come, so that a benchmark resumes, and their intervals over seeds."""

import pickle
from pathlib import Path

import numpy as np
from scipy import stats

RESULTS = Path("build/training")


def saved(path, compute):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_suffix(".part")
        staged.write_bytes(pickle.dumps(compute()))
        staged.replace(path)
    return pickle.loads(path.read_bytes())


def over_seeds(values, form=".3f"):
    """The mean, and half the width of its 95% interval by Student's t."""
    if len(values) < 2:
        return f"{values[0]:{form}}"
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):{form}} ± {half:{form.lstrip('+')}}"
