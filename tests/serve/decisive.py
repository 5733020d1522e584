"""The built-in model, given fits whose answers can be worked out by hand."""

import json
import math
import shutil
from pathlib import Path

from tests.serve.helpers import BUNDLE

RELEASED = Path(__file__).parents[1] / "fixtures/bundle-v1/1"  # format 1, which has few fits
CLASSES = json.loads((BUNDLE / "manifest.json").read_text("utf-8"))["classes"]
LEAST_CONFIDENCE = {0.01: 0.999, 0.05: 0.9, 0.2: 1e-9}  # by max_error
RULE = {
    "score": "confidence",
    "thresholds": [math.log(1 - confidence) for confidence in LEAST_CONFIDENCE.values()],
    "max_errors": list(LEAST_CONFIDENCE),
    "accepted": [299, 350, 400],
    "errors": [0, 10, 65],
    "images": 1000,
}


def decisive_bundle(target, **changes):
    """Per class, sets hold the likeliest class, a shirt from a probability of 0.001, and always a bag."""
    shutil.copytree(BUNDLE, target)
    manifest = json.loads((target / "manifest.json").read_text("utf-8"))
    others = [index for index, name in enumerate(CLASSES) if name not in ("Shirt", "Bag")]
    labels = others * 19 + [CLASSES.index("Bag")] * 18 + [CLASSES.index("Shirt")] * 19
    manifest["calibration"] |= {
        "decisions": {"ap2": RULE, "ap1": RULE | {"max_errors": [0.03, 0.05, 0.2]}},
        "conformal_scores": dict.fromkeys(["ap1", "ap2"], [0.0] * (len(labels) - 1) + [0.999]),
        "conformal_classes": dict.fromkeys(["ap1", "ap2"], labels),
        **changes,
    }
    (target / "manifest.json").write_text(json.dumps(manifest))
    return target


def copy_without_decisions(model, target):
    """A calibration on few images may follow it, since it has no max_error or max_miss to lose."""
    path = shutil.copytree(model, target) / "1/manifest.json"
    manifest = json.loads(path.read_text("utf-8"))
    manifest["calibration"] |= {"decisions": {}, "conformal_classes": {}}
    path.write_text(json.dumps(manifest))
    return target
