"""How far `ap1` of an exported pretrained model is from its library's own answer.

Exits with 1 if a probability differs by more than 5e-3 from the same file, or 1e-4 from the same tensor.
"""

import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import click
import numpy as np
import timm
import torch
import transformers
from matplotlib import cbook
from PIL import Image
from tabulate import tabulate

from ap2serve import Predictor
from ap2serve.backend.devices import choose_device
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.ir.storage import read_network

BACKBONE = "hf/facebook/dinov2-small"
NAMES = ("timm/resnet18.a1_in1k", "hf/microsoft/resnet-50", "hf/google/vit-base-patch16-224", BACKBONE)
FOLDER = Path("build/sources")
FROM_FILE, FROM_TENSOR = 5e-3, 1e-4


def picture_files():
    """Three photographs, in three widths each, and enlarged to a phone's 12 megapixels with some grain."""
    photos = [files("sklearn.datasets.images") / name for name in ("china.jpg", "flower.jpg")]
    photos.append(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    folder, random = FOLDER / "pictures", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    small, large = list(photos), []
    for number, photo in enumerate(map(Image.open, photos)):
        for cut, suffix in ((5, "png"), (101, "jpg")):
            small.append(folder / f"{number}-{cut}.{suffix}")
            photo.crop((cut, 0, *photo.size)).save(small[-1])
        large.append(folder / f"{number}-phone.jpg")
        if not large[-1].exists():
            pixels = np.asarray(photo.resize((4032, 3024) if photo.width > photo.height else (3024, 4032)))
            grain = random.integers(-6, 7, pixels.shape, np.int16)
            Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(large[-1], quality=92)
    return {"photos": list(map(str, small)), "12 megapixels": list(map(str, large))}


def bundle_of(name, photos):
    """Made by one command, as a user would. `ap1` is the same whatever the noise."""
    out = FOLDER / name.rpartition("/")[2]
    words = (
        ["train", "--arch", name, "--data", photos]
        if name == BACKBONE
        else ["export", name, "--noise", "head"]
    )
    if not (out / "1").exists():
        subprocess.run(
            [sys.executable, "-m", "ap2serve", *words, "--no-input-noise", "--out", out], check=True
        )
    return open_bundle(out / "1")


def timm_pipelines(name, bundle):
    model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return model, {"timm": lambda file: model(transform(Image.open(file))[None]).softmax(1)[0]}


def transformers_pipelines(name, bundle):
    """With each of its two ways to resize. The backbone is given the head that was trained here."""
    labels = dict(enumerate(bundle.manifest.classes))
    location = name.removeprefix("hf/")
    model = transformers.AutoModelForImageClassification.from_pretrained(location, id2label=labels).eval()
    if name == BACKBONE:
        network = read_network(bundle)
        model.classifier.load_state_dict(
            {role: network.weights[key] for role, key in network.output.weights.items()}
        )

    def answering(backend):
        processor = transformers.AutoImageProcessor.from_pretrained(location, backend=backend)
        pipeline = transformers.pipeline(
            "image-classification", model, image_processor=processor, device="cpu"
        )

        def probabilities(file):
            scores = {answer["label"]: answer["score"] for answer in pipeline(file, top_k=len(labels))}
            return [scores[label] for label in labels.values()]

        return probabilities

    return lambda x: model(x).logits, {backend: answering(backend) for backend in ("pil", "torchvision")}


@torch.no_grad()
def differences(name, photos, groups):
    bundle = bundle_of(name, photos)
    model, pipelines = (timm_pipelines if name.startswith("timm/") else transformers_pipelines)(name, bundle)
    preprocessing = bundle.manifest.preprocessing
    inputs = preprocessing.normalise(
        np.stack([preprocessing.pixels(Image.open(file)) for file in groups["photos"]])
    )
    found = Runtime(bundle, choose_device("cpu", 1)).run(inputs, "ap1", calibration="none").probabilities
    yield "tensors", "", np.abs(found - model(torch.from_numpy(inputs)).softmax(1).numpy()).max(), FROM_TENSOR
    predictor = Predictor.load(bundle.path)
    for group, paths in groups.items():
        answers = predictor.predict(paths, method="ap1", calibration="none").predictions
        found = np.array([answer.probabilities for answer in answers])
        for library, pipeline in pipelines.items():
            yield (
                group,
                library,
                np.abs(found - np.array([pipeline(file) for file in paths])).max(),
                FROM_FILE,
            )


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option(
    "--photos", help=f"A folder for each class, to train a head on {BACKBONE}. Without it, that is left out."
)
def main(names, photos):
    groups = picture_files()
    chosen = [name for name in names or NAMES if photos or name != BACKBONE]
    rows = [(name, *row) for name in chosen for row in differences(name, photos, groups)]
    print(
        tabulate(
            rows, ["model", "from", "pipeline", "largest difference", "allowed"], "github", floatfmt=".1e"
        )
    )
    sys.exit(any(difference > allowed for *_, difference, allowed in rows))


if __name__ == "__main__":
    main()
