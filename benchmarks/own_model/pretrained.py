"""Four pretrained models with no dropout. Each is exported once, and all benchmarks share that bundle.

The photos are CIFAR-10's. They have no ImageNet labels, so for an ImageNet model they are model-labelled by
another one, with which it sometimes disagrees.
"""

import csv
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
import transformers
from PIL import Image

import ap2zoo
from ap2zoo.data.sources import open_data
from ap2zoo.frontends.class_names import class_names
from ap2zoo.frontends.inputs import preprocessing_for
from ap2zoo.frontends.loading import open_source
from ap2zoo.frontends.source import LoadOptions
from benchmarks.transformer.dinov2 import BACKBONE, fit_classifier
from benchmarks.transformer.reference import shuffled

FOLDER = Path("build/pretrained")
_HEAD_PHOTOS = 200


class Case(NamedTuple):
    source: str
    teacher: str | None  # the model that labels its photos; without one, they keep their own labels
    calibration_photos: int
    test_photos: int
    effort: float = 0.1  # with a posterior, nearly all of it goes into the estimate of accuracy


CASES = {
    "resnet-18": Case("timm/resnet18.a1_in1k", "resnet-50", 300, 400),
    "resnet-50": Case("hf/microsoft/resnet-50", "resnet-18", 1000, 400, effort=1.0),
    "vit-b": Case("hf/google/vit-base-patch16-224", "resnet-18", 100, 150),
    "dinov2-s": Case(str(FOLDER / "dinov2-cifar10"), None, 150, 300),
}

names_argument = click.argument("names", nargs=-1, type=click.Choice(CASES))
data_option = click.option("--data", default="cifar10", help="CIFAR-10, with its test split.")


def bundle(name, data):
    """Its folder. The first call exports it, and prints how long that took."""
    case, out = CASES[name], FOLDER / name
    if not (out / "1").exists():
        if not case.teacher:
            _save_dinov2(Path(case.source), open_data(data))
        classes = class_names(open_source(case.source, LoadOptions()), None)
        files, labels = labelled_photos(name, data, case.calibration_photos)
        with (FOLDER / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            rows = ((path.resolve(), classes[label]) for path, label in zip(files, labels, strict=True))
            csv.writer(file).writerows([("path", "label"), *rows])
        start = time.perf_counter()
        ap2zoo.export(case.source, out, calibration_data=file.name, effort=case.effort)
        seconds, threads = time.perf_counter() - start, torch.get_num_threads()
        print(
            f"{name}: export with {len(files)} photos took {seconds:.0f} s on {threads} threads.", flush=True
        )
    return out / "1"


def labelled_photos(name, data, count, split="main"):
    """Files, and the index of each one's class."""
    opened, teacher = open_data(data), CASES[name].teacher
    photos = shuffled(getattr(opened, split)).take(np.arange(count))
    files = [_as_file(source, f"{split}-{index}") for index, source in enumerate(photos.sources)]
    if not teacher:
        return files, np.array([opened.classes.index(label) for label in photos.labels])
    kept = FOLDER / f"labels-{teacher}-{split}.npy"
    if not kept.exists() or len(np.load(kept)) < count:
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.save(kept, _predicted(CASES[teacher].source, photos, opened.classes))
    return files, np.load(kept)[:count]


def _as_file(source, name):
    if isinstance(source, Path):
        return source
    file = FOLDER / "photos" / f"{name}.png"
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(source).save(file)
    return file


@torch.no_grad()
def _predicted(name, photos, classes):
    source = open_source(name, LoadOptions())
    model = source.model.eval().to(memory_format=torch.channels_last)
    preprocessing = preprocessing_for(source, {})
    batches = photos.load(preprocessing, classes).inputs(preprocessing, 4)
    outputs = (model(torch.from_numpy(inputs)) for inputs in batches)
    return torch.cat([getattr(output, "logits", output).argmax(1) for output in outputs]).numpy()


def _save_dinov2(folder, data):
    """The backbone has no classifier. It gets one from photos that are not used for anything else."""
    if folder.exists():
        return
    model = transformers.AutoModelForImageClassification.from_pretrained(
        BACKBONE, id2label=dict(enumerate(data.classes))
    )
    draft = folder.with_suffix(".draft")
    model.save_pretrained(draft)
    transformers.AutoImageProcessor.from_pretrained(BACKBONE, backend="pil").save_pretrained(draft)
    preprocessing = preprocessing_for(open_source(draft, LoadOptions()), {})
    photos = shuffled(data.main).take(np.arange(-_HEAD_PHOTOS, 0)).load(preprocessing, data.classes)
    model.classifier.load_state_dict(fit_classifier(model, photos, preprocessing))
    model.save_pretrained(draft)
    draft.rename(folder)
