"""Says how to export a model that was named where a bundle is wanted."""

import os
import shlex
from pathlib import Path

_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors")


def export_advice(name: str, path: Path) -> str | None:
    """For a path that holds no bundle. None if it does not look like a model either."""
    if path.suffix.lower() in _WEIGHTS:
        return f"{name} holds weights, and is no bundle. `ap2 export --help` says how to make one."
    if path.suffix.lower() == ".onnx":
        needs = " --classes NAMES --mean MEAN --std STD"
    elif name.startswith(("timm/", "hf/")) or os.access(path / "config.json", os.F_OK):
        needs = ""
    else:
        return None
    return (
        f"{name} must become a bundle first. Run this, and then name bundles/mine instead:\n"
        f"  ap2 export {shlex.quote(name)}{needs} --calibration-data PHOTOS --out bundles/mine"
    )
