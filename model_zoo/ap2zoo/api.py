"""`ap2zoo.export`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from torch import nn

from ap2serve.bundle.manifest import Precision
from ap2serve.bundle.preprocessing import Interpolation
from ap2serve.errors import OptionError
from ap2serve.text import counted, listed
from ap2zoo.calibration.parts import calibration_parts
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import open_data
from ap2zoo.errors import ModelError
from ap2zoo.frontends.class_names import class_names
from ap2zoo.frontends.inputs import preprocessing_for, size_of
from ap2zoo.frontends.library_check import check_pictures
from ap2zoo.frontends.loading import open_source
from ap2zoo.frontends.noise_choice import NoiseOptions, offers_input_noise, report_noise, traced_with_noise
from ap2zoo.frontends.pytorch.agreement import check_agreement
from ap2zoo.frontends.source import LoadOptions, Source
from ap2zoo.ir.network import Network
from ap2zoo.passes.noise import NoiseChoice
from ap2zoo.publish.calibrating import CalibrationOptions
from ap2zoo.publish.classifier import Classifier, made_up_pictures
from ap2zoo.publish.publishing import publish
from ap2zoo.tasks.choice import TaskName, choose_task
from ap2zoo.terminal import printing

log = logging.getLogger(__name__)

_COMPARED_IMAGES = 5
_MAX_WEIGHT_BYTES = 1.9e9  # an ONNX graph holds 2 GiB


class _DefaultWord(str):
    """Yields to what a source supplies, unlike the same word when a caller gives it."""


class _DefaultColour(tuple[int, ...]):
    """Likewise."""


_BILINEAR: Any = _DefaultWord("bilinear")
_RGB: Any = _DefaultWord("rgb")
_BLACK = _DefaultColour((0, 0, 0))


def export(
    model: nn.Module | str | Path | Source,
    out: str | Path,
    *,
    input_shape: Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    resize: int | Sequence[int] | None = None,
    crop: int | Sequence[int] | None = None,
    interpolation: Interpolation = _BILINEAR,
    channel_order: Literal["rgb", "bgr"] = _RGB,
    background: Sequence[int] | None = _BLACK,
    antialias: bool = True,
    white_level: int | None = None,
    calibration_data: str | Path | None = None,
    data_options: DataOptions | None = None,
    task: TaskName | None = None,
    noise: NoiseChoice = "auto",
    noise_from: str | None = None,
    input_noise: bool | None = None,
    paper: bool = False,
    exact: bool = False,
    effort: float = 1.0,
    seed: int = 0,
    precision: Precision = "float32",
) -> Path:
    """Writes the model as the next version in the folder `out`, prints what it found, and returns the version.

    `model` is a module, `"timm/NAME"`, `"hf/OWNER/NAME"`, a folder saved by transformers, or an ONNX file.
    Options are needed only for what it does not supply itself, and override what it does.

    `input_shape` is (channels, height, width), and `classes` follow the order of the logits. `mean` and `std`
    apply to pixels from 0 to 1. `resize` and `crop` are torchvision's `Resize` and `CenterCrop`; with neither,
    pictures are stretched. `input_noise` is offered where the model has dropout and allows it, unless False; True
    also admits a model with neither dropout nor calibration data. `paper` gives the paper's printed approximations.
    `antialias=False` resizes as OpenCV does, and `white_level` is the level that is white in deep images.
    `background` shows through transparency; None drops alpha, as a model from timm or transformers does anyway.
    `task` is by default `multilabel` if several outputs end in a sigmoid. One logit takes two `classes`.
    `noise` is the model's own `dropout`, a `posterior` over its last layer, or dropout in its `head` alone.
    `noise_from` names a layer before which the model's noise is switched off.
    `precision` is that of the layers before the first noise: `int8` for a CPU, or `float16` for a GPU.
    docs/own-model.md has the rest.
    """
    pictures = {
        "input_shape": input_shape,
        "mean": mean,
        "std": std,
        "resize": resize,
        "crop": crop,
        "interpolation": None if interpolation is _BILINEAR else interpolation,
        "channel_order": None if channel_order is _RGB else channel_order,
        "background": None if background is _BLACK else () if background is None else background,
        "antialias": antialias,
        "white_level": white_level,
    }
    noises = NoiseOptions(noise, noise_from, input_noise, has_data=calibration_data is not None)
    size, folder = size_of(input_shape), Path(out).expanduser()
    if not (0 < effort < math.inf and 0 <= seed < 2**53):
        raise OptionError("effort must be positive, and seed a whole number from 0 to below 2⁵³.")
    if precision not in get_args(Precision):
        raise OptionError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}.")
    if precision != "float32" and calibration_data is None:
        raise OptionError(f"{precision} must be tried on your images. Give --calibration-data.")
    with printing(err=False):
        source = model if isinstance(model, Source) else open_source(model, LoadOptions(size=size))
        preprocessing, names = preprocessing_for(source, pictures), class_names(source, classes)
        traced = traced_with_noise(source, preprocessing.input_shape, noises)
        kind, network, outputs = choose_task(source, traced, names, task)
        network = replace(network, paper=paper)
        _check_fit(network, names)
        offers_noise = offers_input_noise(network, noises)
        report_noise(network, noises)
        parts, pixels = None, made_up_pictures(preprocessing, _COMPARED_IMAGES)
        if calibration_data is not None:
            data = open_data(calibration_data, data_options or DataOptions(), multilabel=kind.several_labels)
            parts = calibration_parts(data, preprocessing, names, seed)
            pixels = parts.fitting.values[:_COMPARED_IMAGES]
            if background is _BLACK and white_level is None and parts.fitting.files is not None:
                check_pictures(source, preprocessing, parts.fitting.files)
        gap = check_agreement(source.model, network, preprocessing, pixels, outputs)
        log.info("Agreement: ap1 is within %.1e of the model's own %s", gap, kind.likelihood.name)
        provenance = {"model": source.name, "difference_from_model": gap}
        ready = Classifier(network, kind, preprocessing, names, offers_noise, provenance=provenance)
        return publish(ready, folder, parts, CalibrationOptions(exact, effort, seed, precision=precision))


def _check_fit(network: Network, classes: Sequence[str]) -> None:
    (logits,) = network.output.shape
    if logits != len(classes):
        raise ModelError(
            f"The model gives {counted(logits, 'logit')}, but "
            f"{counted(len(classes), 'class is', 'classes are')} named: {listed(classes, 4)}. Name one for each."
        )
    if sum(weight.nbytes for weight in network.weights.values()) > _MAX_WEIGHT_BYTES:
        raise ModelError(
            f"The model's weights exceed the limit of {_MAX_WEIGHT_BYTES / 1e9} GB for a bundle."
        )
