"""Recognises what `--data` points to."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ap2serve.errors import DataError
from ap2serve.images.folders import image_files, is_stray
from ap2zoo.data import cifar
from ap2zoo.data.idx import find_idx, read_idx
from ap2zoo.data.images import Images
from ap2zoo.data.label_csv import read_label_csv
from ap2zoo.data.published import PUBLISHED, fetch

log = logging.getLogger(__name__)

_SPLIT_NAMES = (("train", "training"), ("val", "valid", "validation"), ("test", "testing"))


@dataclass(frozen=True)
class DataSet:
    """`test` is for reports alone: nothing is ever fitted to it."""

    main: Images
    classes: Sequence[str]
    validation: Images | None = None
    test: Images | None = None
    main_is_training: bool = False

    def for_calibration(self) -> Images:
        if self.main_is_training and not self.validation:
            log.warning("Using the training split. If the model saw it, it will look surer than it is.")
        return self.validation or self.main

    def for_evaluation(self) -> Images:
        if self.test or self.validation:
            log.info("Using the %s split", "test" if self.test else "validation")
        return self.test or self.for_calibration()


def open_data(source: str | Path) -> DataSet:
    """A published name, a CSV of paths and labels, or a folder of IDX files, class folders or bare images."""
    path = Path(source).expanduser()
    if str(source) in PUBLISHED and not path.exists():
        return _open_folder(fetch(str(source)), PUBLISHED[str(source)].classes)
    if path.is_dir():
        return _open_folder(path, PUBLISHED[path.name].classes if path.name in PUBLISHED else None)
    if not path.is_file():
        raise DataError(f"{source} is no file or folder, and none of {', '.join(PUBLISHED)}.")
    if path.name.endswith((".tar.gz", ".tgz", ".tar")):
        return _open_cifar(path)
    rows = read_label_csv(path)
    images = Images([file for file, _ in rows], [label for _, label in rows])
    return DataSet(images, _classes(images))


def _open_cifar(archive: Path) -> DataSet:
    train, test = cifar.read_cifar(archive)
    return DataSet(train, cifar.CLASSES, test=test, main_is_training=True)


def _open_folder(folder: Path, idx_classes: Sequence[str] | None) -> DataSet:
    if archive := cifar.find_cifar(folder):
        return _open_cifar(archive)
    if train := _idx_split(folder, "train", idx_classes):
        test = _idx_split(folder, "t10k", idx_classes)
        return DataSet(train, idx_classes or _classes(train), test=test, main_is_training=True)
    children = [child for child in sorted(folder.iterdir()) if child.is_dir() and not is_stray(child)]
    splits = [next((c for c in children if c.name.lower() in names), None) for names in _SPLIT_NAMES]
    # "train" may also be a class of vehicle; as a split, it holds class folders.
    if splits[0] and (train := _class_folders(splits[0])).labels is not None:
        for other in (child for child in children if child not in splits):
            log.warning("%s is not used: beside %s, only val and test folders are.", other, splits[0].name)
        validation, test = map(_labelled_split, splits[1:])
        return DataSet(train, _classes(train), validation, test, main_is_training=True)
    images = _class_folders(folder)
    return DataSet(images, _classes(images))


def _labelled_split(folder: Path | None) -> Images | None:
    """Competitions hand out their test images without labels."""
    images = _class_folders(folder) if folder else None
    if images and images.labels is None:
        log.warning("%s is not used, because it has no class folders.", folder)
        return None
    return images


def _idx_split(folder: Path, split: str, classes: Sequence[str] | None) -> Images | None:
    files = find_idx(folder, split)
    if files is None:
        return None
    pictures, labels = read_idx(files[0], 3), read_idx(files[1], 1)
    if len(pictures) != len(labels):
        raise DataError(f"{files[0]} has {len(pictures)} images, but {files[1]} has {len(labels)} labels.")
    names = dict(enumerate(classes or ()))
    return Images(list(pictures), [names.get(label, str(label)) for label in labels.tolist()])


def _class_folders(folder: Path) -> Images:
    """Images that all lie directly in the folder are unlabelled."""
    files = image_files(folder)
    if not files:
        raise DataError(f"{folder} holds no images.")
    loose = [file for file in files if file.parent == folder]
    if len(loose) == len(files):
        return Images(files, None)
    if loose:
        raise DataError(f"{loose[0]} is in no class folder. Move it into one, or out of {folder}.")
    return Images(files, [_composed(file.relative_to(folder).parts[0]) for file in files])


def _composed(label: str) -> str:
    """macOS stores accents in folder names as separate characters."""
    return unicodedata.normalize("NFC", label)


def _classes(images: Images) -> list[str]:
    """Sorted as people count: 2 comes before 10."""

    def key(name: str) -> tuple[list[int | str], str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name

    return sorted(set(images.labels or ()), key=key)
