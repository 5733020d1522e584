"""Takes a classifier to its next version: fits, checks the graphs, certifies on them, measures and writes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.files import Bundle
from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.methods import Method
from ap2serve.promises.scores import Scores
from ap2zoo.calibration.accuracy import damaged_copies
from ap2zoo.calibration.evidence import ONE_PASS_METHODS, Evidence, Scored, certified
from ap2zoo.calibration.kept import read_matches
from ap2zoo.calibration.parts import Parts
from ap2zoo.calibration.pipeline import CalibrationOptions, calibrate
from ap2zoo.data.damage import Damage
from ap2zoo.data.images import Pixels
from ap2zoo.errors import ModelError
from ap2zoo.evaluation.evaluate import trials
from ap2zoo.evaluation.scoring import ImageRuntime, score_together
from ap2zoo.ir import anatomy
from ap2zoo.ir.storage import read_network
from ap2zoo.passes.endings import ends_in_sigmoid
from ap2zoo.publish import findings
from ap2zoo.publish.assembly import VERIFIED_INPUTS, verified
from ap2zoo.publish.classifier import Classifier
from ap2zoo.publish.draft import recalibrated
from ap2zoo.publish.origins import read_out_of_fold, read_trained_on, with_trained_on, without_paths
from ap2zoo.publish.reference import verify_kept
from ap2zoo.publish.task import Task
from ap2zoo.publish.writing import check_writable, write_bundle

log = logging.getLogger(__name__)

_GUARANTEES = {
    "held-out": "Calibrating on {} fitting and {} held-out images. The guarantee is held-out, which is exact.",
    "cross-fitted": "Calibrating on {} images, which all certify. The guarantee is cross-fitted, which is not exact.",
}


def publish(
    model: Classifier, out: Path, parts: Parts | None, options: CalibrationOptions, test: Pixels | None = None
) -> Path:
    """Returns the new version's folder in `out`. Its quality is measured on `test`, if there is any."""
    check_writable(out)
    model = replace(model, provenance={**without_paths(model.provenance), "calibration": vars(options)})
    if parts is None:
        log.warning("With no calibration data, variances are too small and there are no sets or novelty.")
        bundle, _ = checked(model, out, None)
    else:
        log.info(_GUARANTEES[parts.guarantee].format(*map(len, parts)))
        model = fitted(model, parts.fitting, options)
        bundle = _certified(model, out, parts, options.effort, test)
    if model.folds:
        answers = model.unseen_outputs(model.folds.logits(model.folds.training), Method.AP2)
        model = replace(model, out_of_fold=answers["probabilities"])
    findings.report_cost(bundle)
    path = write_bundle(with_trained_on(bundle, model.trained_on, model.out_of_fold), out)
    log.info("Wrote %s", path)
    return path


def fitted(model: Classifier, data: Pixels, options: CalibrationOptions) -> Classifier:
    given = model.network, model.preprocessing, model.task.likelihood, data, options
    network, fits = calibrate(
        *given,
        input_noise=model.input_noise,
        kept=model.fits if options.keep_match else None,
        folds=model.folds,
    )
    folds = model.folds._replace(stem=fits.stem) if model.folds and fits.stem else None
    return replace(model, network=network, fits=fits, folds=folds)


def checked(
    model: Classifier, out: Path, pixels: NDArray[np.uint8] | None
) -> tuple[Bundle[ImageManifest], ImageRuntime]:
    """Some deep networks blow noise in the input up beyond float32's reach. They go without that option."""
    try:
        return verified(model, out, pixels)
    except ModelError:
        if not (model.input_noise and model.has_own_noise):
            raise
    without = verified(replace(model, input_noise=False), out, pixels)
    log.warning("Input noise is not offered: under it, this network's export does not reproduce torch.")
    return without


def scores_of(
    runtime: ImageRuntime, model: Classifier, data: Pixels, methods: Sequence[Method]
) -> dict[Method, Scores]:
    """What a request would get. Photos that the head was trained on are answered by that of their fold."""
    served = dict(
        zip(methods, score_together(runtime, data, {method: {} for method in methods}), strict=True)
    )
    if model.folds is None or data.folds is None:
        return served
    logits = model.folds.logits(data)
    return {m: replace(scores, **model.unseen_outputs(logits, m)) for m, scores in served.items()}


def served_evidence(runtime: ImageRuntime, model: Classifier, parts: Parts, effort: float) -> Evidence:
    def scored(data: Pixels) -> Scored:
        return Scored(np.asarray(data.labels), scores_of(runtime, model, data, ONE_PASS_METHODS))

    def damaged(rows: NDArray[np.int64], damage: Damage, level: float) -> Scored:
        chosen = parts.fitting.take(rows)
        return scored(replace(chosen, values=damage(np.asarray(chosen.values), level)))

    labels, scores = scored(parts.fitting)
    unseen = {m: replace(found, novelty=model.fits.unseen_novelty[m]) for m, found in scores.items()}
    cost = None if anatomy.has_opaque_stem(model.network) else anatomy.cost(model.network)
    copies = damaged_copies(cost, len(labels), effort)
    fitting = Scored(labels, unseen)
    held_out = fitting if parts.guarantee == "cross-fitted" else scored(parts.held_out)
    return Evidence(model.classes, fitting, held_out, damaged, copies)


def _certified(model: Classifier, out: Path, parts: Parts, effort: float, test: Pixels | None) -> Bundle:
    log.info("Exporting, and checking the export against torch")
    bundle, runtime = checked(model, out, parts.fitting.values[:VERIFIED_INPUTS])
    calibration = model.fits.calibration
    if model.has_own_noise:
        runtime.stem = model.stem  # the same graph, which has run the fitting images already
        calibration = calibration.model_copy(
            update={
                "images": calibration.images | {"held_out": len(parts.held_out)},
                "guarantee": parts.guarantee,
            }
        )
        if parts.fitting.labels is None:
            log.warning(
                "The images have no labels, so the model gets no temperatures, prediction sets or decisions."
            )
        else:
            calibration = certified(
                calibration, served_evidence(runtime, model, parts, effort), model.task.promises
            )
    cost = anatomy.cost(model.network, anatomy.noisy_nodes(model.network)) / min(effort, 1)
    data, kind = (parts.held_out, parts.guarantee) if test is None else (trials(test), "test")
    spare = parts.fitting.take(slice(0 if data is parts.fitting else None))
    bundle, scores = bundle.amended(calibration=calibration), partial(scores_of, runtime, model)
    task = type(runtime.task)(bundle.manifest)  # with the promises, which the runtime's own does not have
    quality = findings.measure(runtime, task, scores, data, kind, cost, model.task.measuring.quality, spare)
    return bundle.amended(quality=quality)


def reopened(bundle: Bundle[ImageManifest], task: Task, *, keep_match: bool = False) -> Classifier:
    """Ready to publish the bundle's next version."""
    manifest = bundle.manifest
    model = Classifier(
        read_network(bundle),
        task,
        manifest.preprocessing,
        manifest.classes,
        manifest.capabilities.input_noise,
        provenance=recalibrated(manifest),
        samples=bundle.samples(),
        trained_on=read_trained_on(bundle),
        out_of_fold=record[1] if (record := read_out_of_fold(bundle)) else None,
    )
    if ends_in_sigmoid(model.network):
        raise ModelError(
            f"{manifest.name} ends in a sigmoid whose outputs were taken for logits, so its probabilities are not "
            "the model's, and calibration cannot mend that. Export the model again, with --task multilabel."
        )
    if keep_match:
        model = replace(model, fits=read_matches(bundle, model.network))
        verify_kept(bundle, model)
    return model
