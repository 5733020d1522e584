"""Rows of a table in; for each target a mean, a variance and an interval out.

After training come AP2's match to sampling, the 1/τ term, and the scores behind the intervals.
"""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.bundle.files import Bundle
from ap2serve.bundle.graphs import Graph, graph_for
from ap2serve.errors import OptionError
from ap2serve.inference.options import parse_options
from ap2serve.inference.runtime import Runtime
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE
from ap2serve.promises.scores import Floats
from ap2serve.tables.columns import made_up_codes
from ap2serve.tables.regression import Gaussian, RegressionCalibration, RegressionManifest, TargetNoise
from ap2serve.text import counted, printable
from ap2zoo.data.options import DataOptions
from ap2zoo.errors import ModelError
from ap2zoo.evaluation import tables
from ap2zoo.evaluation.comparison import Request, Variant
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import TorchSampler, run_moments, run_plain
from ap2zoo.ir.storage import read_network
from ap2zoo.lowering.graphs import Scope
from ap2zoo.moments.base import Moments
from ap2zoo.publish.assembly import verified
from ap2zoo.publish.draft import Draft, recalibrated
from ap2zoo.publish.writing import check_writable, write_bundle
from ap2zoo.tables.reading import labelled_rows
from ap2zoo.tables.rows import Rows, Schema

log = logging.getLogger(__name__)

FEWEST_HELD_OUT, MOST_HELD_OUT = 20, 1000  # 19 rows are the fewest that support a coverage of 0.95

_METHODS = (Method.AP1, Method.AP2, Method.sampling(100))  # those that get intervals
_READING = ("encoding", "total_rows")
_MATCHED_ROWS, _MATCHED_SAMPLES = 256, 100
_BATCH = 4096
_TINY = 1e-12
# Dropout's share of the mean variance. It keeps some, since only that part grows away from the data.
_SHARES = np.linspace(0.1, 0.99, 30)
_MEASURES = {
    "rmse": ("RMSE", ".4g"),
    "log_likelihood": ("log-likelihood", ".3f"),
    "interval_coverage": ("interval coverage", ".2%"),
    "interval_width": ("interval width", ".4g"),
}

ONLY_OPTIONS = {
    "train": ("target", "ignore", "category", "hidden", "dropout", "effort", "seed", *_READING),
    "calibrate": ("seed", *_READING),
    "evaluate": ("methods", "coverage", "form", "device", *_READING),
}

_Runtime = Runtime[RegressionManifest, Gaussian]


@dataclass(frozen=True)
class Regression(Draft):
    checked_inputs = 8

    columns: Schema
    match: list[float]
    noise: TargetNoise

    @property
    def graphs(self) -> list[Graph]:
        return list(map(graph_for, _METHODS))

    def outputs(self, graph: Graph, scope: Scope) -> dict[str, Tensor]:
        return (ap1_outputs if graph.family == Method.AP1 else ap2_outputs)(scope.network, scope.inputs)

    def manifest(self, **shared: Any) -> RegressionManifest:
        fitted = RegressionCalibration(variance_match=self.match, noise=self.noise, conformal_scores={})
        return RegressionManifest(task="regression", **self.columns._asdict(), calibration=fitted, **shared)

    def made_up_inputs(self, count: int, seed: int) -> NDArray[Any]:
        return made_up_codes(self.columns.inputs, count, seed)

    def bundle(self, out: Path, held_out: Rows) -> Bundle[RegressionManifest]:
        """In memory. The intervals are fitted with the very graphs that will serve."""
        bundle, runtime = verified(self, out)
        found = quality(runtime, held_out, Method.AP2)
        for target, figures in found.items():
            summary = f"RMSE {figures['rmse']:.4g}, log-likelihood {figures['log_likelihood']:.3f}"
            log.info("ap2 on %d held-out rows, for %s: %s", len(held_out), target, summary)
        scores = {
            method: np.sort(
                runtime.run(held_out.inputs, method).conformal_scores(held_out.targets).T
            ).tolist()
            for method in _METHODS
        }
        return bundle.amended(
            calibration=bundle.manifest.calibration.model_copy(update={"conformal_scores": scores}),
            quality={"data": "held-out", "rows": len(held_out), Method.AP2: found},
        )


def recalibrate(
    bundle: Bundle[RegressionManifest], data: str, reading: DataOptions, out: Path, seed: int
) -> Path:
    manifest = bundle.manifest
    columns = Schema(manifest.inputs, manifest.targets)
    rows = labelled_rows(data, columns, reading)
    check_writable(out)
    network, provenance = read_network(bundle), recalibrated(manifest)
    return write_bundle(calibrated_bundle(out, network, columns, rows, seed, provenance), out)


def evaluate(runtime: _Runtime, data: str, reading: DataOptions, request: Request) -> str:
    if request.form == "html":
        raise OptionError("The HTML report is for classifiers. For a regression, use --format table or json.")
    manifest = runtime.manifest
    rows = labelled_rows(data, Schema(manifest.inputs, manifest.targets), reading)
    found = {
        str(v): quality(runtime, rows, *v, request.coverage if v.is_conformal(runtime) else None)
        for v in request.variants or map(Variant, _METHODS)
    }
    model, coverage = f"{manifest.name}/{manifest.version}", request.coverage or DEFAULT_COVERAGE
    if request.form == "json":
        fields = {"model": model, "rows": len(rows), "coverage": coverage, "methods": found}
        return json.dumps(fields, indent=2)
    lines = [["method", "target", *tables.headings(_MEASURES)]]
    for method, targets in found.items():
        lines += [[method, printable(name), *tables.cells(_MEASURES, targets[name])] for name in targets]
    title = f"Quality on {counted(len(rows), 'row')}, with intervals at coverage {coverage}"
    return str(tables.Table(title, lines))


def ap1_outputs(network: Network, inputs: Tensor) -> dict[str, Tensor]:
    return {"mean": run_plain(network, {INPUT: inputs})[network.output.name]}


def ap2_outputs(network: Network, inputs: Tensor) -> dict[str, Tensor]:
    """E(ŷ) and Var(ŷ) under dropout, in one pass."""
    output = run_moments(network, {INPUT: Moments(inputs)})[network.output.name]
    return {"mean": output.mean, "variance": output.variance_or_zero()}


def loss(network: Network, inputs: Tensor, targets: Tensor) -> Tensor:
    """The log of E(y − ŷ)² under dropout, which AP2 gives without sampling.

    Up to a constant, that is the data term of the variational bound at its best τ.
    """
    mean, variance = ap2_outputs(network, inputs).values()
    errors = mean - targets
    return variance.addcmul(errors, errors).mean(0).log().sum()


def calibrated_bundle(
    out: Path, network: Network, columns: Schema, rows: Rows, seed: int, provenance: Mapping[str, Any]
) -> Bundle[RegressionManifest]:
    """`rows` were not trained on. Half of them fit the variance, and the others the intervals."""
    rows.require(2 * FEWEST_HELD_OUT, "Calibration")
    fitting, held_out = rows.split(min(len(rows) // 2, MOST_HELD_OUT), seed)
    inputs, targets = columns.tensors(fitting)
    match = match_sampling(network, inputs, seed)
    noise, _ = fit_noise(network, match, inputs, targets)
    return Regression(network, columns, match, noise, provenance=provenance).bundle(out, held_out)


@torch.no_grad()
def match_sampling(network: Network, inputs: Tensor, seed: int) -> list[float]:
    """For each target, the factor that gives AP2's deviation the same average as sampling's."""
    inputs = inputs[:_MATCHED_ROWS]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        repeated = (part.repeat_interleave(_MATCHED_SAMPLES, 0) for part in inputs.split(32))
        parts = [run_plain(network, {INPUT: part}, TorchSampler())[network.output.name] for part in repeated]
    sampled = torch.cat(parts).unflatten(0, (-1, _MATCHED_SAMPLES)).var(1)
    analytic = ap2_outputs(network, inputs)["variance"]
    ratios = (sampled + _TINY).sqrt().sum(0) / (analytic + _TINY).sqrt().sum(0)
    return [float(ratio) ** 2 for ratio in _finite(ratios)]


@torch.no_grad()
def fit_noise(
    network: Network, match: list[float], inputs: Tensor, targets: Tensor
) -> tuple[TargetNoise, float]:
    """The likeliest s and 1/τ in Var(y*) = s·Var(ŷ) + 1/τ, and the log-likelihood that they reach.

    Given dropout's share of the variance, the best overall size has a closed form. So only the share is searched.
    """
    parts = [ap2_outputs(network, part) for part in inputs.split(_BATCH)]
    mean, variance = (_finite(torch.cat([part[field] for part in parts])) for field in ("mean", "variance"))
    errors = (targets.numpy() - mean) ** 2 + _TINY
    usual = (variance * match).mean(0) + _TINY
    sizes, likelihoods = [], []
    for share in _SHARES:
        shape = share * variance * match / usual + (1 - share)
        sizes.append((errors / shape).mean(0))
        likelihoods.append(log_likelihood(errors, shape * sizes[-1]))
    best = np.argmax(likelihoods, 0)
    size, shares = np.choose(best, sizes), _SHARES[best]
    noise = TargetNoise(
        dropout_scale=(size * shares / usual).tolist(), inverse_tau=(size * (1 - shares)).tolist()
    )
    return noise, float(np.max(likelihoods, 0).sum())


def log_likelihood(squared_errors: Floats, variance: Floats) -> Floats:
    """Of a Gaussian, averaged over the rows, for each target."""
    return np.asarray(-0.5 * (squared_errors / variance + np.log(2 * math.pi * variance)).mean(0))


def quality(
    runtime: _Runtime, rows: Rows, method: str, calibration: str = "full", coverage: float | None = None
) -> dict[str, dict[str, float]]:
    """By target and measure, in the targets' own units. What a method has no output for is left out."""
    options = parse_options({"method": method, "calibration": calibration, "coverage": coverage}.items())
    outputs = runtime.task.columns(
        runtime.run(rows.inputs, method, calibration=calibration, seed=1), options.method, options
    )
    errors = (rows.targets - outputs["mean"]) ** 2
    measures = {"rmse": np.sqrt(errors.mean(0))}
    if "variance" in outputs and outputs["variance"].all():
        measures["log_likelihood"] = log_likelihood(errors, outputs["variance"])
    if "interval" in outputs:
        low, high = np.moveaxis(outputs["interval"], 2, 0)
        measures["interval_coverage"] = ((low <= rows.targets) & (rows.targets <= high)).mean(0)
        measures["interval_width"] = (high - low).mean(0)
    return {
        target.name: {measure: float(values[index]) for measure, values in measures.items()}
        for index, target in enumerate(runtime.manifest.targets)
    }


def _finite(values: Tensor) -> Floats:
    if not values.isfinite().all():
        raise ModelError(
            "The model gives values that are not finite. Check its weights, and the rows' scale."
        )
    return values.double().numpy()
