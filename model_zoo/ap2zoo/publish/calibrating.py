"""Fits all that changes an answer: a posterior, the matches to sampling, novelty and the temperatures."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ap2serve.bundle.image_manifest import Calibration
from ap2serve.bundle.manifest import Precision
from ap2serve.inference.sampling import Sampler, chunk_rows
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats
from ap2zoo.calibration.batches import in_batches
from ap2zoo.calibration.budget import budget
from ap2zoo.calibration.collages import collages
from ap2zoo.calibration.head import HeadInputs, head_inputs, spread_logits
from ap2zoo.calibration.matching import Match, Problem, Steps, match_sampling
from ap2zoo.calibration.novelty import Features, fit_novelty, novelty_features, novelty_of, quantiles_of
from ap2zoo.calibration.posterior import fit_posterior, with_posterior, without_posterior
from ap2zoo.calibration.temperature import temperatures
from ap2zoo.data.images import Pixels
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_moments, run_plain
from ap2zoo.lowering.graphs import Graphs, Scope, noisy_input
from ap2zoo.lowering.stem import cpu_session
from ap2zoo.moments.base import Moments
from ap2zoo.publish.classifier import Classifier
from ap2zoo.publish.precision import served_stem

log = logging.getLogger(__name__)

_NOISE_LEVELS = (0.0001, 0.001, 0.003, 0.01, 0.03)
_NOISE_EFFORT, _COLLAGE_EFFORT = 0.5, 0.05
_SAMPLES = "(samples)"  # no node has this name


@dataclass(frozen=True)
class CalibrationOptions:
    exact: bool = False
    effort: float = 1.0
    seed: int = 0
    keep_match: bool = False  # of the version that is recalibrated
    precision: Precision = "float32"


def calibrate(model: Classifier, data: Pixels, options: CalibrationOptions) -> Classifier:
    """`data` was not trained on, or else the heads of its folds answer for it.

    A network with no noise of its own gets a posterior first, which a later calibration fits afresh.
    Whatever needs no gradient runs in onnxruntime, from the outputs of the stem that will serve.
    """
    likelihood, plain = model.task.likelihood, without_posterior(model.network)
    if needs_posterior := not options.keep_match and not anatomy.noise_sources(plain):
        model = replace(model, network=with_posterior(plain))
    model = replace(model, given_stem=served_stem(model, data, options.precision))
    if needs_posterior:
        network = fit_posterior(
            model.network, partial(model.stem_values, data), data, likelihood, options.seed
        )
        model = replace(model, network=network)
    if not model.has_own_noise:
        return replace(model, calibration=Calibration(images={"fitting": len(data)}))
    model, samples = _matched(model, data, options)
    features, inputs = _probed(model, data)
    if unseen := model.unseen_logits(data):
        samples += (unseen.mean - features[Method.AP1].logits)[: len(samples), None]
        features = dict.fromkeys(features, features[Method.AP1]._replace(logits=unseen.mean))
        inputs = inputs._replace(mean=unseen.mean, variance=unseen.variance_or_zero())
    calibration = Calibration(
        temperatures=_temperatures(model, data, features[Method.AP1].logits, inputs, samples),
        images={"fitting": len(data), "sampled": len(samples)},
    )
    del samples, inputs  # with many classes, novelty needs their room
    return _with_novelty(replace(model, calibration=calibration), features)


def matched_without_data(model: Classifier, options: CalibrationOptions) -> Classifier:
    """AP2's errors lie in the network far more than in the pictures, so made-up ones correct most of them."""
    data, options = (
        collages(model.preprocessing, options.seed),
        replace(options, effort=options.effort * _COLLAGE_EFFORT),
    )
    matches = {}
    with _seeded(options.seed):
        for noisy in [graph.input_noise for graph in model.matched_graphs]:
            problem, steps = (_under_input_noise if noisy else _under_own_noise)(model, data, options)
            if problem.needs_match(steps.body_batch):
                matches[noisy] = match_sampling(problem, model.task.likelihood, steps, exact=True)
    return replace(model, matches=matches)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        yield


def _matched(model: Classifier, data: Pixels, options: CalibrationOptions) -> tuple[Classifier, Tensor]:
    """The model with its matches to sampling, and the sampled logits of the first images."""
    matches, likelihood = dict(model.matches), model.task.likelihood
    with _seeded(options.seed):
        if model.input_noise and not options.keep_match:
            problem, steps = _under_input_noise(model, data, options)
            matches[True] = match_sampling(problem, likelihood, steps, exact=options.exact)
        problem, steps = _under_own_noise(model, data, options)
        if not options.keep_match:
            matches[False] = match_sampling(problem, likelihood, steps, exact=options.exact)
    return replace(model, matches=matches), problem.samples


def _under_own_noise(model: Classifier, data: Pixels, options: CalibrationOptions) -> tuple[Problem, Steps]:
    network, stem, noisy = model.network, model.stem, anatomy.noisy_nodes(model.network)
    plan = budget(anatomy.cost(network, noisy), len(model.classes), len(data), options.effort)
    doing = "Drawing" if options.keep_match else "Matching one pass (ap2) to"
    log.info("%s %d random samples of each of %d images", doing, plan.samples, plan.images)
    body = cpu_session(Graphs(network, stem).sampling())
    sampler = Sampler(body, chunk_rows(anatomy.largest_sampled_activation(network), "cpu"))

    def sample(rows: slice) -> dict[str, Tensor | Floats]:
        feeds = stem.feeds(inputs := model.preprocessing.normalise(data.values[rows]))
        handed = {name: stem.values(feeds)[name] for name in anatomy.stem_outputs(network)}
        return {**handed, _SAMPLES: sampler.logits({INPUT: inputs, **feeds}, plan.samples, options.seed)}

    found = in_batches(sample, plan.images, "Sampling")
    samples = found.pop(_SAMPLES)
    return Problem(network, {name: Moments(x) for name, x in found.items()}, noisy, samples), plan.steps


def _under_input_noise(model: Classifier, data: Pixels, options: CalibrationOptions) -> tuple[Problem, Steps]:
    """One fit for all levels of noise: each image is sampled at one of them."""
    network, preprocessing = model.network, model.preprocessing
    plan = budget(anatomy.cost(network), len(model.classes), len(data), options.effort * _NOISE_EFFORT)
    log.info(
        "Preparing for requests that give input_variance, with %d samples of each of %d images",
        plan.samples,
        plan.images,
    )
    inputs = preprocessing.normalise(data.values[: plan.images])
    levels = np.resize(np.array(_NOISE_LEVELS, np.float32), len(inputs))
    graph = Graphs(network, model.stem).sampling(model.input_precision)
    sampler = Sampler(cpu_session(graph), chunk_rows(anatomy.largest_activation(network), "cpu"))

    def sample(row: slice) -> dict[str, Floats]:
        return {
            _SAMPLES: sampler.logits({INPUT: inputs[row]}, plan.samples, options.seed, levels[row].item())
        }

    samples = in_batches(sample, len(inputs), "Sampling", 1)[_SAMPLES]
    noisy = noisy_input(
        torch.from_numpy(inputs), torch.from_numpy(levels)[:, None, None, None], preprocessing
    )
    return Problem(network, {INPUT: noisy}, None, samples), plan.steps


def _temperatures(
    model: Classifier, data: Pixels, plain: Tensor, inputs: HeadInputs, samples: Tensor
) -> dict[str, float]:
    def logits(method: Method) -> Iterator[tuple[Tensor, Tensor]]:
        labels, source = (
            torch.from_numpy(np.asarray(data.labels)),
            samples if method == Method.MC else plain[:, None],
        )
        for rows in torch.arange(len(source)).split(32):
            if method == Method.AP2:
                own = HeadInputs(*(part[rows] for part in inputs))
                mean, deviations = spread_logits(own, model.matches[False].head)
                yield mean[..., None] + deviations, labels[rows]
            else:
                yield source[rows].transpose(1, 2), labels[rows]

    return {} if data.labels is None else temperatures(logits, model.task.likelihood)


def _with_novelty(model: Classifier, features: Mapping[Method, Features]) -> Classifier:
    plain, means = features[Method.AP1], features[Method.AP2]
    fits = {Method.AP2: fit_novelty(means)}
    # With noise only before the last layer, both methods see the same features.
    same = plain is means or torch.allclose(plain.layers, means.layers, 1e-4, 1e-5)
    fits[Method.AP1] = fits[Method.AP2] if same else fit_novelty(plain)
    quantiles = {method: quantiles_of(distances) for method, (_, distances) in fits.items()}
    fields = {"novelty_quantiles": quantiles[Method.AP2], "ap1_novelty_quantiles": quantiles[Method.AP1]}
    return replace(
        model,
        novelty={method: fit for method, (fit, _) in fits.items()},
        unseen_novelty={method: novelty_of(fit[1], quantiles[method]) for method, fit in fits.items()},
        calibration=model.calibration.model_copy(update=fields),
    )


def _probed(model: Classifier, data: Pixels) -> tuple[dict[Method, Features], HeadInputs]:
    graph = Graphs(model.network, model.stem).one_pass("probe", partial(_inner_values, model.matches[False]))
    probe = cpu_session(graph)

    def run(rows: slice) -> dict[int, Floats]:
        feeds = model.stem.feeds(model.preprocessing.normalise(data.values[rows]))
        return dict(enumerate(probe.run({name: feeds[name] for name in probe.input_names})))

    found = list(in_batches(run, len(data), "Running the images").values())
    return {Method.AP1: Features(*found[:3]), Method.AP2: Features(*found[3:6])}, HeadInputs(*found[6:])


def _inner_values(match: Match, scope: Scope) -> dict[str, Tensor]:
    """The `Features` of ap1 and of ap2, and then the `HeadInputs`."""
    network, known, noisy = scope.network, scope.stem(), anatomy.noisy_nodes(scope.network)
    values = run_moments(network, {name: Moments(x) for name, x in known.items()}, match.tuning, only=noisy)
    parts = (
        *novelty_features(network, run_plain(network, known, only=noisy)),
        *novelty_features(network, {name: moments.mean for name, moments in values.items()}),
        *head_inputs(network, values),
    )
    return {f"inner_{index}": part for index, part in enumerate(parts)}
