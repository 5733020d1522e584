"""What `--precision int8` saves and costs, for heads that `ap2 train` fits on three pretrained backbones.

FOLDER holds a folder of photos for each class. Bundles that are already in build/int8 are not made again.
"""

import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np

from ap2serve import Predictor
from ap2serve.backend.ort import ONE_CORE
from ap2serve.bundle.files import resolve
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.frontends.huggingface import DEFAULT_BACKBONE
from benchmarks.speed.report import print_hardware, print_header, print_row

OUT = Path("build/int8")
BACKBONES = {
    "resnet-18": "timm/resnet18.a1_in1k",
    "resnet-50": "hf/microsoft/resnet-50",
    "dinov2-small": DEFAULT_BACKBONE,
}
TRAINING, TEST, MAX_ERROR = 400, 500, 0.05


def split(folder):
    """Links the training photos into a folder of their own, and returns the test photos."""
    files = sorted(folder.resolve().glob("*/*.jpg"))
    files = [files[at] for at in np.random.default_rng(0).permutation(len(files))]
    for file in files[:TRAINING]:
        link = OUT / "photos" / file.parent.name / file.name
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    return files[TRAINING : TRAINING + TEST]


def trained(name, precision):
    out = OUT / name / precision
    if not (out / "1").exists():
        options = "--arch", BACKBONES[name], "--tune", "head", "--precision", precision, "--effort", "0.1"
        command = sys.executable, "-m", "ap2serve", "train", "--data", OUT / "photos", "--out", out
        subprocess.run([*command, *options, "--no-input-noise"], check=True, stdout=sys.stderr)
    return out


def milliseconds(plain, quantised, rounds=15, runs=5):
    """Of this thread's processor time, for ap1 of the first and ap2 of the second. They take turns."""
    jobs = [
        (Runtime(open_bundle(resolve(out)), ONE_CORE), m) for out, m in ((plain, "ap1"), (quantised, "ap2"))
    ]
    image, times = jobs[0][0].task.made_up_inputs(1), np.empty((rounds, 2))
    for turn, job in np.ndindex(times.shape):
        runtime, method = jobs[job]
        start = time.thread_time()
        for _ in range(runs):
            runtime.run(image, method)
        times[turn, job] = 1000 * (time.thread_time() - start) / runs
    return np.median(times, 0)


def answers(out, files):
    """The labels, the accuracy, the share accepted, and the largest share that the test labels would allow."""
    predictor = Predictor.load(out, device="cpu", threads=1)
    found = [p for file in files for p in predictor.predict([file], max_error=MAX_ERROR).predictions]
    labels = np.array([p.label for p in found])
    wrong = labels != [file.parent.name for file in files]
    counts = np.arange(1, len(files) + 1)
    risks = wrong[np.argsort([-max(p.probabilities) for p in found])].cumsum() / counts
    accepted = np.mean([p.decision == "accept" for p in found])
    return labels, 1 - wrong.mean(), accepted, counts[risks <= MAX_ERROR].max(initial=0) / len(files)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(BACKBONES)))
@click.option("--times-only", is_flag=True)
def main(folder, names, times_only):
    files = split(folder)
    print_hardware()
    quality = () if times_only else ("accuracy", f"accepted at {MAX_ERROR}", "in hindsight", "labels changed")
    print_header("backbone", "ap1 in float32, ms", "ap2 in int8, ms", "ratio", *quality)
    for name in names or BACKBONES:
        bundles = [trained(name, precision) for precision in ("float32", "int8")]
        plain, quantised = milliseconds(*bundles)
        cells = []
        if not times_only:
            (old, *before), (new, *after) = (answers(out, files) for out in bundles)
            cells = [f"{a:.1%} to {b:.1%}" for a, b in zip(before, after, strict=True)]
            cells.append(f"{np.mean(old != new):.1%}")
        print_row(name, f"{plain:.1f}", f"{quantised:.1f}", f"{quantised / plain:.2f}", *cells)


if __name__ == "__main__":
    main()
