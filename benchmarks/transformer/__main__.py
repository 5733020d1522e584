"""How close ap2 comes to sampling, and at what cost, for DINOv2 with dropout in its last four or all blocks."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

import ap2zoo
from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.inference import bench
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.fidelity import equivalent_samples, errors
from benchmarks.own_model.against_torch import scores_of
from benchmarks.transformer import dinov2, reference

# For each number of noisy blocks: the samples of each test photo, and the counts that ap2 is held against.
CASES = {4: (300, (10, 30, 100, 150)), 12: (100, (3, 10, 30, 50))}
METHODS = {"ap1": ("ap1", "none"), "ap2, uncalibrated": ("ap2", "none"), "ap2": ("ap2", "variance")}
CALIBRATION_PHOTOS = 500
SPLITS = 40


def export(blocks, data, out, effort):
    """Calibrates on training photos that the head never saw."""
    rows = reference.HEAD_PHOTOS + np.arange(CALIBRATION_PHOTOS)
    photos, preprocessing = reference.shuffled(data.main).take(rows), dinov2.PREPROCESSING
    with tempfile.TemporaryDirectory() as folder:
        for index, (source, label) in enumerate(zip(photos.sources, photos.labels, strict=True)):
            picture = Image.open(source) if isinstance(source, Path) else Image.fromarray(source)
            Path(folder, label).mkdir(exist_ok=True)
            picture.save(Path(folder, label, f"{index}.png"))
        model, start = reference.model(blocks, data), time.perf_counter()
        ap2zoo.export(
            model,
            out,
            classes=data.classes,
            calibration_data=folder,
            effort=effort,
            **preprocessing.model_dump(include={"input_shape", "mean", "std", "interpolation"}),
        )
    print(
        f"{blocks} blocks: export took {time.perf_counter() - start:.0f} s on {torch.get_num_threads()} threads."
    )


def fidelity(blocks, data, runtime):
    """Half of the samples are the reference, and the rivals come from the other half, in many random splits."""
    total, counts = CASES[blocks]
    logits, photos = (
        torch.from_numpy(reference.samples(blocks, data, total)).double(),
        reference.test_photos(blocks, data),
    )
    batches = list(photos.inputs(dinov2.PREPROCESSING, len(photos)))
    ours = {
        name: runtime.run(batches[0], method, calibration=kind) for name, (method, kind) in METHODS.items()
    }
    random, splits = np.random.default_rng(0), []
    for _ in range(SPLITS):
        truth, rest = logits[:, random.permutation(total)].chunk(2, 1)
        rivals = {f"{count} samples": scores_of(rest[:, :count]) for count in counts}
        splits.append({name: errors(scores, scores_of(truth)) for name, scores in (ours | rivals).items()})
    found = {
        name: {key: np.mean([split[name][key] for split in splits]) for key in measures}
        for name, measures in splits[0].items()
    }
    accuracy = np.mean(scores_of(logits).probabilities.argmax(1) == photos.labels)
    print(f"\nDropout in {blocks} blocks, {len(photos)} test photos, {accuracy:.1%} right by {total} samples")
    for name, measures in found.items():
        ladders = {key: [found[f"{count} samples"][key] for count in counts] for key in measures}
        cells = (
            f"{key} {equivalent_samples(error, counts, ladders[key])}" for key, error in measures.items()
        )
        print(f"  {name}: {', '.join(cells)}", flush=True)


def cost(blocks, runtime):
    for batch in (1, 8):
        for row in bench.measure(runtime, ["ap2", "mc-10"], batch=batch, rounds=11 if batch == 1 else 3):
            print(
                f"{blocks} blocks, batch {batch}, {row.method}: {row.median_ms:.1f} ms, {row.times_ap1:.2f}× ap1"
            )


@click.command()
@click.option("--data", default="cifar10", help="CIFAR-10, with its test split.")
@click.option("--blocks", type=click.Choice(CASES), multiple=True, help="With dropout.  [default: both]")
@click.option("--effort", default=1.0)
@click.option(
    "--only", type=click.Choice(["export", "fidelity", "cost"]), help="The last two reuse the bundle."
)
def main(data, blocks, effort, only):
    data = None if only == "cost" else open_data(data)
    for count in blocks or CASES:
        out = reference.FOLDER / f"dinov2-{count}"
        if only in (None, "export"):
            export(count, data, out, effort)
        if only != "export":
            runtime = Runtime(open_bundle(resolve(out)), choose_device("cpu", 1))
            if only != "cost":
                fidelity(count, data, runtime)
            if only != "fidelity":
                cost(count, runtime)


if __name__ == "__main__":
    main()
