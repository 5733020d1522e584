"""How far `ap1` of an exported pretrained model is from its library's own answer.

Exits with 1 if a probability differs by more than 5e-3 from the same file, or 1e-4 from the same tensor.
A large JPEG file is decoded at a reduced size, on purpose, so it has a limit of its own.
"""

import sys
from importlib.resources import files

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
from benchmarks.own_model import pretrained

FROM_FILE, FROM_TENSOR, FROM_REDUCED_FILE = 5e-3, 1e-4, 0.03


def picture_files():
    """Three photographs, in three widths each, and enlarged to a phone's 12 megapixels with some grain."""
    photos = [files("sklearn.datasets.images") / name for name in ("china.jpg", "flower.jpg")]
    photos.append(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    folder, random = pretrained.FOLDER / "pictures", np.random.default_rng(0)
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
    return list(map(str, small)), list(map(str, large))


def timm_pipelines(name, bundle):
    model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return model, {"timm": lambda file: model(transform(Image.open(file))[None]).softmax(1)[0]}


def transformers_pipelines(name, bundle):
    """With each of its two ways to resize."""
    labels = dict(enumerate(bundle.manifest.classes))  # two of ImageNet's own names are the same
    location = name.removeprefix("hf/")
    model = transformers.AutoModelForImageClassification.from_pretrained(location, id2label=labels).eval()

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
def differences(name, bundle, small, large):
    model, pipelines = (timm_pipelines if name.startswith("timm/") else transformers_pipelines)(name, bundle)
    preprocessing = bundle.manifest.preprocessing
    inputs = preprocessing.normalise(np.stack([preprocessing.pixels(Image.open(file)) for file in small]))
    found = Runtime(bundle, choose_device("cpu", 1)).run(inputs, "ap1", calibration="none").probabilities
    yield "tensors", "", np.abs(found - model(torch.from_numpy(inputs)).softmax(1).numpy()).max(), FROM_TENSOR
    predictor = Predictor.load(bundle.path)
    groups = {
        "photos": (small, small, FROM_FILE),
        "12 megapixels, decoded whole": (large, list(map(Image.open, large)), FROM_FILE),
        "12 megapixels, as files": (large, large, FROM_REDUCED_FILE),
    }
    theirs = {library: {file: run(file) for file in small + large} for library, run in pipelines.items()}
    for group, (paths, given, allowed) in groups.items():
        answers = predictor.predict(given, method="ap1", calibration="none").predictions
        found = np.array([answer.probabilities for answer in answers])
        for library, expected in theirs.items():
            yield group, library, np.abs(found - np.array([expected[file] for file in paths])).max(), allowed


@click.command()
@pretrained.names_argument
@pretrained.data_option
def main(names, data):
    pictures, rows = picture_files(), []
    for name in names or pretrained.CASES:
        bundle = open_bundle(pretrained.bundle(name, data))
        rows += [(name, *row) for row in differences(pretrained.CASES[name].source, bundle, *pictures)]
    print(
        tabulate(
            rows, ["model", "from", "pipeline", "largest difference", "allowed"], "github", floatfmt=".1e"
        )
    )
    sys.exit(any(difference > allowed for *_, difference, allowed in rows))


if __name__ == "__main__":
    main()
