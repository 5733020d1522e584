"""The bundles that get timed. All but the built-in one have random weights, which cost the same."""

import shutil
from pathlib import Path

import numpy as np

from ap2serve import tasks
from ap2serve.bundle.files import DEFAULT_MODEL, resolve
from ap2serve.bundle.preprocessing import Preprocessing

FOLDER = Path("build/speed")
# name: architecture, input shape, classes, exact
UNTRAINED = {
    "built-in-exact": ("convnet", (1, 28, 28), 10, True),
    "all-cnn": ("all-cnn", (3, 32, 32), 10, False),
    "all-cnn-exact": ("all-cnn", (3, 32, 32), 10, True),
    "100-classes": ("convnet", (1, 28, 28), 100, False),
    "1000-classes": ("convnet", (1, 28, 28), 1000, False),
}
_IMAGES = 1200  # enough for the novelty fit to reach its full size


def open_bundle(name):
    return tasks.open_bundle(resolve(DEFAULT_MODEL if name == "built-in" else FOLDER / name))


def untrained_module(architecture, shape, classes):
    """Batch norm has seen some noise, so that activations have the scale of a trained network's."""
    import torch

    from ap2zoo.architectures import Plan, build

    torch.manual_seed(0)
    module = build(architecture, Plan(shape, classes, 0.2))
    for layer in module.modules():
        if hasattr(layer, "momentum"):
            layer.momentum = None
    with torch.no_grad():
        module.train()(torch.randn(16, *shape))
    return module.eval()


def export(name):
    """A short calibration on noise, so that the graph has every part that a real one has."""
    from ap2zoo.calibration.parts import divide
    from ap2zoo.data.images import Pixels
    from ap2zoo.frontends.pytorch.trace import trace
    from ap2zoo.passes.simplify import simplify
    from ap2zoo.publish.assembly import assemble
    from ap2zoo.publish.calibrating import CalibrationOptions, calibrate
    from ap2zoo.publish.classifier import Classifier
    from ap2zoo.publish.writing import write_bundle
    from ap2zoo.tasks.classification import CLASSIFICATION

    architecture, shape, count, exact = UNTRAINED[name]
    network = simplify(trace(untrained_module(architecture, shape, count), shape))
    preprocessing = Preprocessing(input_shape=shape, mean=(0.5,) * shape[0], std=(0.29,) * shape[0])
    classes = [str(index) for index in range(count)]
    noise = np.random.default_rng(0).integers(256, size=(_IMAGES, *shape), dtype=np.uint8)
    parts = divide(Pixels(noise, None))
    task = Classifier(network, CLASSIFICATION, preprocessing, classes, input_noise=False)
    task = calibrate(task, parts.fitting, CalibrationOptions(exact, effort=1e-3))
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    (FOLDER / name).mkdir(parents=True)
    bundle = assemble(task, FOLDER / name)
    print(write_bundle(bundle, FOLDER / name), "factorised:", list(task.matches[False].tuning.factorised))


if __name__ == "__main__":
    import sys

    for name in sys.argv[1:] or UNTRAINED:
        export(name)
