"""Takes a classifier to its next version: fits, checks the graphs, certifies on them, measures and writes."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.files import Bundle
from ap2serve.bundle.graphs import STEM
from ap2serve.bundle.image_manifest import Calibration, ImageManifest
from ap2serve.methods import Method
from ap2zoo.calibration.accuracy import damaged_copies
from ap2zoo.calibration.evidence import ONE_PASS_METHODS, Evidence, Scored
from ap2zoo.calibration.kept import read_match
from ap2zoo.calibration.parts import Parts
from ap2zoo.data.damage import Damage
from ap2zoo.data.images import Pixels
from ap2zoo.errors import ModelError
from ap2zoo.evaluation.evaluate import trials
from ap2zoo.evaluation.scoring import ImageRuntime, score_together
from ap2zoo.evaluation.tables import Fields
from ap2zoo.ir import anatomy
from ap2zoo.ir.storage import read_network
from ap2zoo.lowering.stem import Stem
from ap2zoo.passes.endings import ends_in_sigmoid
from ap2zoo.publish import findings
from ap2zoo.publish.assembly import VERIFIED_INPUTS, verified
from ap2zoo.publish.calibrating import CalibrationOptions, calibrate, matched_without_data
from ap2zoo.publish.classifier import Classifier
from ap2zoo.publish.draft import recalibrated
from ap2zoo.publish.origins import OUT_OF_FOLD, TRAINED_ON, training_files, without_paths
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
        log.warning(
            "With no calibration data, ap2 is matched on made-up pictures. There are no sets or novelty."
        )
        bundle, _ = checked(matched_without_data(model, options), out, None)
    else:
        log.info(_GUARANTEES[parts.guarantee].format(len(parts.fitting), len(parts.held_out)))
        model = _with_record(calibrate(model, parts.fitting, options))
        log.info("Exporting, and checking the export against torch")
        bundle, runtime = checked(model, out, parts.fitting.values[:VERIFIED_INPUTS])
        runtime.stem = model.stem  # the same graph, which has run the fitting images already
        bundle = bundle.amended(**_measured(runtime, model, parts, options.effort, test))
    findings.report_cost(bundle)
    path = write_bundle(bundle, out)
    log.info("Wrote %s", path)
    return path


def _with_record(model: Classifier) -> Classifier:
    if model.training is None:
        return model
    logits = model.unseen_logits(model.training)
    answers = model.unseen_scores(logits, Method.AP2).probabilities if logits else None
    return replace(model, files={**model.files, **training_files(model.training, answers)})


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


def _measured(
    runtime: ImageRuntime, model: Classifier, parts: Parts, effort: float, test: Pixels | None
) -> Fields:
    """The manifest's `calibration`, with the promises, and its `quality`. Each image is scored once for both."""
    data, kind = (parts.held_out, parts.guarantee) if test is None else (trials(test), "test")
    calibration, quality = dict(model.calibration), Fields(data=kind, images=len(data))
    if model.has_own_noise:
        images = model.calibration.images | {"held_out": len(parts.held_out)}
        calibration |= {"images": images, "guarantee": parts.guarantee}
    if parts.fitting.labels is None:
        log.warning(
            "The images have no labels, so the model gets no temperatures, prediction sets or decisions."
        )
    else:
        evidence = _evidence(runtime, model, parts, effort)
        for promise in model.task.promises if model.has_own_noise else ():
            calibration |= promise(evidence)
        # With the promises, which the runtime's own task does not have.
        certified = runtime.manifest.model_copy(update={"calibration": Calibration(**calibration)})
        task = type(runtime.task)(certified)
        measured = evidence.held_out if test is None else _scored(runtime, model, data)
        spare = None if measured is evidence.fitting else evidence.fitting
        quality |= findings.against_labels(task, measured, kind, spare)
    if model.has_own_noise:
        cost = anatomy.cost(model.network, anatomy.noisy_nodes(model.network)) / min(effort, 1)
        quality |= findings.against_sampling(runtime, data, cost)
    return {"calibration": Calibration(**calibration), "quality": quality}


def _evidence(runtime: ImageRuntime, model: Classifier, parts: Parts, effort: float) -> Evidence:
    def damaged(rows: NDArray[np.int64], damage: Damage, level: float) -> Scored:
        chosen = parts.fitting.take(rows)
        return _scored(runtime, model, replace(chosen, values=damage(np.asarray(chosen.values), level)))

    fitting = _scored(runtime, model, parts.fitting, model.unseen_novelty)
    held_out = fitting if parts.guarantee == "cross-fitted" else _scored(runtime, model, parts.held_out)
    if parts.strays:
        held_out = held_out._replace(strays=_scored(runtime, model, parts.strays).scores)
        fitting = held_out if parts.guarantee == "cross-fitted" else fitting
    cost = None if anatomy.has_opaque_stem(model.network) else anatomy.cost(model.network)
    copies = damaged_copies(cost, len(parts.fitting), effort)
    return Evidence(model.classes, fitting, held_out, damaged, copies)


def _scored(
    runtime: ImageRuntime, model: Classifier, data: Pixels, novelty: Mapping[Method, Any] | None = None
) -> Scored:
    """What a request would get, with that `novelty` if it is given. A head never answers for its training photos."""
    methods, logits = ONE_PASS_METHODS if model.has_own_noise else [Method.AP1], model.unseen_logits(data)
    served = [] if logits and novelty else score_together(runtime, data, [(method, {}) for method in methods])
    novelty = novelty or {method: own.novelty for method, own in zip(methods, served, strict=True)}
    scores = [model.unseen_scores(logits, method) for method in methods] if logits else served
    return Scored(data, {m: replace(own, novelty=novelty[m]) for m, own in zip(methods, scores, strict=True)})


def reopened(bundle: Bundle[ImageManifest], task: Task, *, keep_match: bool = False) -> Classifier:
    """Ready to publish the bundle's next version."""
    manifest, network, offers = bundle.manifest, read_network(bundle), bundle.manifest.capabilities
    records = {name: bundle.file(name) for name in (TRAINED_ON, OUT_OF_FOLD) if name in bundle.files}
    given = network, task, manifest.preprocessing, manifest.classes, offers.input_noise
    model = Classifier(*given, provenance=recalibrated(manifest), files=bundle.samples() | records)
    if ends_in_sigmoid(network):
        raise ModelError(
            f"{manifest.name} ends in a sigmoid whose outputs were taken for logits, so its probabilities are not "
            "the model's, and calibration cannot mend that. Export the model again, with --task multilabel."
        )
    if keep_match:
        matches = {graph.input_noise: read_match(bundle, network, graph) for graph in model.matched_graphs}
        model = replace(model, matches=matches)
        stem = (
            None if manifest.precision == "float32" else Stem(network, manifest.precision, bundle.graph(STEM))
        )
        verify_kept(bundle, replace(model, given_stem=stem))
    return model
