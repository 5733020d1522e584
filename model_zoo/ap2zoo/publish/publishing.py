"""The last steps of `train`, `export` and `calibrate`: calibrate, assemble, verify, measure, write."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.format.bundle import SAMPLE_PREFIX, Bundle
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.images.png import as_png
from ap2serve.inference.options import DEFAULT_COVERAGE
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks.conformal import threshold
from ap2zoo.calibration.fits import Fits
from ap2zoo.calibration.parts import Parts
from ap2zoo.calibration.pipeline import calibrate
from ap2zoo.data.images import Pixels
from ap2zoo.errors import ModelError
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import Network
from ap2zoo.publish import findings
from ap2zoo.publish.assembly import assemble, made_up_pictures
from ap2zoo.publish.reference import verify
from ap2zoo.publish.writing import check_writable, write_bundle

log = logging.getLogger(__name__)

_VERIFIED_IMAGES = 3
_RETRIES = 3


@dataclass(frozen=True)
class Model:
    """All that a bundle holds besides its calibration. `network` is already simplified."""

    network: Network
    preprocessing: Preprocessing
    classes: Sequence[str]
    input_noise: bool = True
    samples: Mapping[str, bytes] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    exact: bool = False
    effort: float = 1.0
    seed: int = 0


def publish(
    model: Model, out: Path, parts: Parts | None, settings: Settings, test: Pixels | None = None
) -> Path:
    """Writes the next version in `out`, and returns its folder. Quality is measured on `test` if there is any."""
    check_writable(out)
    network, preprocessing = model.network, model.preprocessing
    if parts is None:
        log.warning("With no calibration data, variances are too small and there are no sets or novelty.")
        fits = Fits()
        pixels = made_up_pictures(preprocessing, _VERIFIED_IMAGES)
    else:
        fits = calibrate(network, preprocessing, parts, input_noise=model.input_noise, **vars(settings))
        pixels = parts.fitting.values[:_VERIFIED_IMAGES]
        if (scores := fits.calibration.conformal_scores.get("ap2")) and threshold(
            scores, DEFAULT_COVERAGE
        ) is None:
            log.warning(
                "%d held-out images are too few for prediction sets at the default coverage.", len(scores)
            )
    bundle, runtime = _verified(model, out, fits, pixels)
    quality = {}
    if parts is not None:
        cost = anatomy.cost(network, anatomy.noisy_nodes(network)) / min(settings.effort, 1)
        if test is None:
            quality = findings.measure(runtime, parts.held_out, "held-out", cost)
        else:
            shuffled = test.take(np.random.default_rng(0).permutation(len(test)))
            quality = findings.measure(runtime, shuffled, "test", cost)
    findings.report_cost(runtime)
    provenance = {**model.provenance, "calibration": vars(settings)}
    manifest = bundle.manifest.model_copy(update={"quality": quality, "provenance": provenance})
    path = write_bundle(replace(bundle, manifest=manifest), out)
    log.info("Wrote %s", path)
    return path


def _verified(model: Model, out: Path, fits: Fits, pixels: NDArray[np.uint8]) -> tuple[Bundle, Runtime]:
    """Some deep networks blow noise in the input up beyond float32's reach. They go without that option."""
    try:
        return _tried(model, out, fits, pixels)
    except ModelError:
        if not (model.input_noise and anatomy.noise_sources(model.network)):
            raise
    verified = _verified(replace(model, input_noise=False), out, fits, pixels)
    log.warning("Input noise is not offered: under it, this network's export does not reproduce torch.")
    return verified


def _tried(
    model: Model, out: Path, fits: Fits, pixels: NDArray[np.uint8], attempt: int = 0
) -> tuple[Bundle, Runtime]:
    """A network with steps is tried on other pictures too: a fault shows on all, and rounding on few."""
    bundle = assemble(
        out,
        model.network,
        model.preprocessing,
        model.classes,
        fits,
        input_noise=model.input_noise,
        extra_files=model.samples,
        pictures_seed=attempt,
    )
    try:
        return bundle, verify(bundle, model.network, fits, pixels)
    except ModelError:
        if attempt == _RETRIES or not anatomy.has_steps(model.network):
            raise
    others = made_up_pictures(model.preprocessing, _VERIFIED_IMAGES, attempt + 1)
    return _tried(model, out, fits, others, attempt + 1)


def sample_pictures(data: Pixels, count: int) -> dict[str, bytes]:
    """PNG files of the first image of each of the first `count` classes."""
    _, firsts = np.unique(np.asarray(data.labels), return_index=True)
    chosen = data.values[firsts[:count]]
    return {f"{SAMPLE_PREFIX}{number}.png": as_png(pixels) for number, pixels in enumerate(chosen)}
