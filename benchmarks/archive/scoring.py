"""Folders of a published set's pictures, and their scores. What is finished is kept in build/archive."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

WORK = Path("build/archive").absolute()
AP2 = [sys.executable, "-m", "ap2serve"]
BACKBONE = "timm/resnet18.a1_in1k"


def ap2(*arguments, threads=1):
    subprocess.run([*AP2, *map(str, arguments), "--threads", str(threads)], check=True, stdout=sys.stderr)


def backbone():
    """ImageNet's ResNet-18, which has seen none of the labels."""
    if not (out := WORK / "resnet18").joinpath("1").exists():
        flags = ["--noise", "head", "--input-shape", "3,96,96", "--resize", "96,96", "--effort", 0.05]
        ap2("export", BACKBONE, *flags, "--out", out)
    return out


def folder_of(images, chosen, labels, folder):
    """Each picture goes into the folder of its label, under its number in the set."""
    for index, label in zip(chosen, labels, strict=True):
        path, source = folder / label.replace("/", "_") / f"{index}.png", images.sources[index]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with Image.fromarray(source) if isinstance(source, np.ndarray) else Image.open(source) as picture:
                picture.save(path)
    return folder


def scored(folder, model, out):
    ap2("predict", folder, "--model", model, "--embedding", "--method", "ap1", "--out", out)
    return out
