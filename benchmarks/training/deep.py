"""How close one pass comes to sampling in a ResNet-18 that is tuned whole, with channel dropout in every block."""

from pathlib import Path

import click
import torch

from ap2serve.backend.devices import choose_device
from ap2serve.inference.bench import measure
from ap2serve.inference.runtime import Runtime
from ap2zoo.commands.common import zoo_command
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.scoring import score
from benchmarks.training.methods import RECIPE, TEST_IMAGES, Run, figures, first_photos
from benchmarks.training.results import RESULTS

EVERY_BLOCK = RECIPE | {"tune": "all", "channel_dropout": 0.05, "seed": 1}


@click.command(help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True, path_type=Path), help="CIFAR-10.")
@click.option("--size", default=96)
@click.option("--effort", default=1.0)
@click.option("--images", default=60, help="Test images to sample.")
@zoo_command
def main(data, size, effort, images):
    run = Run(first_photos(open_data(data)), RESULTS / f"deep-{size}", True, effort, size=size, **EVERY_BLOCK)
    runtime = Runtime(run.bundle, choose_device("cpu", torch.get_num_threads()))
    found = figures(run.served("ap2"), None)
    print(f"ap2 on {TEST_IMAGES} test images: accuracy {found['accuracy']:.1%}, NLL {found['nll']:.3f}")
    test = run.images.take(slice(images))
    yardstick = Yardstick(runtime, test, 300)
    for method, calibration in (("ap1", "none"), ("ap2", "none"), ("ap2", "variance")):
        distances = yardstick.measure(score(runtime, test, method, calibration=calibration))
        print(
            f"{method}, calibration={calibration}:",
            *(f"{name} {found};" for name, found in distances.items()),
        )
    _, one_pass = measure(Runtime(run.bundle, choose_device("cpu", 1)), ["ap2"], 1, 3)
    print(f"ap2 takes {one_pass.times_ap1:.2f} plain passes")


if __name__ == "__main__":
    main()
