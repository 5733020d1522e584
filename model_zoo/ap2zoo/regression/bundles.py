"""The three ways to a regression bundle in memory: by training, from a network, and by recalibrating."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ap2serve.backend.devices import choose_device
from ap2serve.errors import BundleError
from ap2serve.format.bundle import Bundle
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks.regression import (
    Noise,
    RegressionCalibration,
    RegressionManifest,
    means_and_stds,
    standardise,
)
from ap2zoo.data.images import listed
from ap2zoo.errors import ModelError
from ap2zoo.ir.anatomy import largest_activation
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.publish.assembly import bundle_files, checksums
from ap2zoo.regression.calibration import conformal_scores, fit_noise, match_sampling
from ap2zoo.regression.evaluation import quality
from ap2zoo.regression.graphs import RegressionGraphs, expected_outputs
from ap2zoo.regression.rows import Columns, Rows
from ap2zoo.regression.training import RATES, fit, perceptron, search

log = logging.getLogger(__name__)

HIDDEN = (50,)

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 20, 1000  # 19 rows are the fewest that support a coverage of 0.95
_CHECK_ROWS = 8


def train_bundle(
    out: Path,
    inputs: Sequence[str],
    targets: Sequence[str],
    rows: Rows,
    *,
    hidden: Sequence[int] = HIDDEN,
    rates: Sequence[float] = RATES,
    effort: float = 1.0,
    seed: int = 0,
) -> Bundle:
    """A tenth of the rows is held out for the intervals. The rest choose the recipe and τ, then train it."""
    rows.require(3 * _FEWEST_HELD_OUT, "Training")
    training, held_out = rows.split(min(max(len(rows) // 10, _FEWEST_HELD_OUT), _MOST_HELD_OUT), seed)
    log.info(
        "Training on %d rows, with %d held out. Inputs: %s", len(training), len(held_out), listed(inputs)
    )
    columns = Columns.fitted(inputs, targets, training)
    seen = columns.tensors(training)
    start = perceptron(len(inputs), hidden, len(targets), seed)
    # No gradient reaches the weights of a constant column, so they would stay random.
    start.weights[start.readers(INPUT)[0].weights["weight"]].mul_(seen[0].any(0))
    best = search(start, columns, training, rates, effort, seed)
    log.info("Chosen: dropout %g for %d steps", best.rate, best.steps)
    network = fit(start, *seen, best.rate, best.steps, seed)
    recipe = {
        "hidden": list(hidden),
        "dropout": best.rate,
        "steps": best.steps,
        "effort": effort,
        "seed": seed,
    }
    provenance = {"recipe": recipe, "training_rows": len(training)}
    return _assemble(
        out, network, columns, match_sampling(network, seen[0], seed), best.noise, held_out, provenance
    )


def calibrated_bundle(
    out: Path, network: Network, columns: Columns, rows: Rows, seed: int, provenance: Mapping[str, Any]
) -> Bundle:
    """`rows` were not trained on. Half of them fit the variance, and the others the intervals."""
    rows.require(2 * _FEWEST_HELD_OUT, "Calibration")
    fitting, held_out = rows.split(min(len(rows) // 2, _MOST_HELD_OUT), seed)
    inputs, targets = columns.tensors(fitting)
    match = match_sampling(network, inputs, seed)
    noise, _ = fit_noise(network, match, inputs, targets)
    return _assemble(out, network, columns, match, noise, held_out, provenance)


def _assemble(
    out: Path,
    network: Network,
    columns: Columns,
    match: list[float],
    noise: Noise,
    held_out: Rows,
    provenance: Mapping[str, Any],
) -> Bundle:
    graphs = RegressionGraphs(network)
    files = bundle_files(network, graphs.all(), graphs.stored, _checks(network, columns))
    manifest = RegressionManifest(
        name=out.resolve().name,
        version=1,
        inputs=columns.inputs,
        targets=columns.targets,
        calibration=RegressionCalibration(variance_match=match, noise=noise, conformal_scores={}),
        largest_activation=largest_activation(network),
        provenance=dict(provenance),
        checksums=checksums(files),
    )
    bundle = Bundle(out, manifest, files)
    try:
        runtime = Runtime(bundle, choose_device("cpu", torch.get_num_threads()))
    except BundleError as error:
        raise ModelError(f"Nothing was written, because the export disagrees with torch: {error}") from error
    found = quality(runtime, held_out, "ap2")
    for target, figures in found.items():
        summary = f"RMSE {figures['rmse']:.4g}, log-likelihood {figures['log_likelihood']:.3f}"
        log.info("ap2 on %d held-out rows, for %s: %s", len(held_out), target, summary)
    fitted = manifest.calibration.model_copy(update={"conformal_scores": conformal_scores(runtime, held_out)})
    measured = {"data": "held-out", "rows": len(held_out), "ap2": found}
    return replace(bundle, manifest=manifest.model_copy(update={"calibration": fitted, "quality": measured}))


def _checks(network: Network, columns: Columns) -> dict[str, Any]:
    """Made-up rows: a bundle must not carry its owner's data unasked."""
    mean, std = means_and_stds(columns.inputs)
    rows = np.random.default_rng(0).normal(mean, std, (_CHECK_ROWS, len(mean)))
    expected = expected_outputs(network, torch.from_numpy(standardise(rows, columns.inputs)))
    return {"rows": rows} | {name: values.numpy() for name, values in expected.items()}
