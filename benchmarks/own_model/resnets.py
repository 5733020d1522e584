"""Distance from sampling, and cost, of pretrained ResNets with dropout in their blocks and no fine-tuning."""

from pathlib import Path

import click
import numpy as np
import timm
import torch

import ap2zoo
from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.inference import bench
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.data.sources import open_data
from benchmarks.own_model.against_torch import ap1_difference, distances, show

NAMES = ("resnet18.a1_in1k", "resnet50.a1_in1k")
BUNDLES = Path("build/own-model")


def fidelity(name, photos, size, effort, images):
    backbone = timm.create_model(name, pretrained=True).to(memory_format=torch.channels_last)
    model, config = ap2zoo.insert_dropout(backbone, 0.05, after="layer*.act1"), backbone.pretrained_cfg
    version = ap2zoo.export(
        model,
        BUNDLES / name,
        input_shape=(3, size, size),
        classes=[str(index) for index in range(1000)],
        calibration_data=photos / "calibration",
        input_noise=False,
        effort=effort,
        **{key: config[key] for key in ("mean", "std", "interpolation")},
    )
    runtime = Runtime(open_bundle(version), choose_device("cpu", torch.get_num_threads()))
    preprocessing = runtime.manifest.preprocessing
    pixels = open_data(photos / "test").main.load(preprocessing, []).values
    inputs = preprocessing.normalise(pixels[np.random.default_rng(0).permutation(len(pixels))[:images]])
    found = distances(runtime, model, inputs, 150, 30, [3, 10, 30])
    show(f"{name}: ap1 within {ap1_difference(runtime, model, inputs):.1e}", found)


def cost(name):
    runtime = Runtime(open_bundle(resolve(BUNDLES / name)), choose_device("cpu", 1))
    for row in bench.measure(runtime, ["ap2", "mc-30"], batch=1, rounds=5):
        print(f"{name} {row.method}: {row.median_ms:.1f} ms, {row.times_ap1:.2f} times ap1")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--photos", type=Path, help="Holds unlabelled calibration/ and test/. Without it, only times.")
@click.option("--size", default=96)
@click.option("--effort", default=0.5)
@click.option("--images", default=16, help="Test images to sample.")
def main(names, photos, size, effort, images):
    for name in names or NAMES:
        if photos:
            fidelity(name, photos, size, effort, images)
        cost(name)


if __name__ == "__main__":
    main()
