"""Fits all that changes an answer: a posterior, the matches to sampling, novelty and the temperatures."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from ap2serve.bundle.image_manifest import Calibration
from ap2serve.bundle.manifest import Precision
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.inference.sampling import Sampler, chunk_rows
from ap2serve.methods import Method
from ap2zoo.calibration.budget import budget
from ap2zoo.calibration.fits import Fits, Match
from ap2zoo.calibration.folds import FoldHeads
from ap2zoo.calibration.head import HeadInputs, head_inputs, spread_logits
from ap2zoo.calibration.matching import Problem, match_sampling
from ap2zoo.calibration.novelty import Features, fit_novelty, novelty_features, quantiles_of, shares_below
from ap2zoo.calibration.posterior import fit_posterior, with_posterior, without_posterior
from ap2zoo.calibration.precision import served_stem
from ap2zoo.calibration.temperature import temperatures
from ap2zoo.data.images import Pixels
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_moments, run_plain
from ap2zoo.likelihood import Likelihood
from ap2zoo.lowering.graphs import Graphs, Scope, noisy_input, pixel_precision
from ap2zoo.lowering.stem import Stem, cpu_session
from ap2zoo.moments.base import Moments

log = logging.getLogger(__name__)

_NOISE_LEVELS = (0.0001, 0.001, 0.003, 0.01, 0.03)
_NOISE_EFFORT = 0.5
_BATCH = 8


@dataclass(frozen=True)
class CalibrationOptions:
    exact: bool = False
    effort: float = 1.0
    seed: int = 0
    keep_match: bool = False  # of the version that is recalibrated
    precision: Precision = "float32"


def calibrate(
    network: Network,
    preprocessing: Preprocessing,
    likelihood: Likelihood,
    data: Pixels,
    options: CalibrationOptions,
    *,
    input_noise: bool = True,
    kept: Fits | None = None,
    folds: FoldHeads | None = None,
) -> tuple[Network, Fits]:
    """`data` was not trained on, or else `folds` answer for it. The matches are taken from `kept` if it is given.

    A network with no noise of its own gets a posterior first, which a later calibration fits afresh.
    """
    if needs_posterior := not kept and not anatomy.noise_sources(without_posterior(network)):
        network = with_posterior(without_posterior(network))
    stem = served_stem(network, preprocessing, likelihood, data, options.precision, folds)
    folds = folds and folds._replace(stem=stem)
    if needs_posterior:
        network = fit_posterior(network, stem, preprocessing, data, likelihood, options.seed)
    fitter, noise_match = _Fitter(network, stem, preprocessing, likelihood, data, options), Match()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(options.seed)
        if input_noise:
            noise_match = kept.input_noise if kept else fitter.match_input_noise()
        if not anatomy.noise_sources(network):
            return network, Fits(
                input_noise=noise_match, calibration=Calibration(images={"fitting": len(data)})
            )
        match, samples = fitter.match_own_noise(kept.own_noise if kept else None)
    return network, replace(fitter.after_match(match, samples, folds), input_noise=noise_match)


class _Fitter(NamedTuple):
    """Whatever needs no gradient runs in onnxruntime, from the outputs of the stem that will serve."""

    network: Network
    stem: Stem
    preprocessing: Preprocessing
    likelihood: Likelihood
    data: Pixels
    options: CalibrationOptions

    def match_own_noise(self, kept: Match | None) -> tuple[Match, Tensor]:
        """The fit, and the sampled logits of the first images."""
        network, noisy = self.network, anatomy.noisy_nodes(self.network)
        plan = budget(
            anatomy.cost(network, noisy), network.output.shape[0], len(self.data), self.options.effort
        )
        doing = "Drawing" if kept else "Matching one pass (ap2) to"
        log.info("%s %d random samples of each of %d images", doing, plan.samples, plan.images)
        body = cpu_session(Graphs(network, self.stem).sampling())
        sampler = Sampler(body, chunk_rows(anatomy.largest_sampled_activation(network), "cpu"))
        batches, samples = [], []
        for inputs in self._batches("Sampling", plan.images):
            feeds = self.stem.feeds(inputs)
            batches.append(self.stem.values(feeds))
            samples.append(sampler.logits({INPUT: inputs, **feeds}, plan.samples, self.options.seed))
        known = {
            name: Moments(torch.cat([b[name] for b in batches])) for name in anatomy.stem_outputs(network)
        }
        logits = torch.from_numpy(np.concatenate(samples))
        problem = Problem(network, known, noisy, logits)
        return kept or match_sampling(problem, self.likelihood, plan.steps, exact=self.options.exact), logits

    def match_input_noise(self) -> Match:
        """One fit for all levels of noise: each image is sampled at one of them."""
        network, effort = self.network, self.options.effort * _NOISE_EFFORT
        plan = budget(anatomy.cost(network), network.output.shape[0], len(self.data), effort)
        log.info(
            "Preparing for requests that give input_variance, with %d samples of each of %d images",
            *(plan.samples, plan.images),
        )
        inputs = self.preprocessing.normalise(self.data.values[: plan.images])
        levels = np.resize(np.array(_NOISE_LEVELS, np.float32), len(inputs))
        graph = Graphs(network, self.stem).sampling(pixel_precision(self.preprocessing))
        sampler = Sampler(cpu_session(graph), chunk_rows(anatomy.largest_activation(network), "cpu"))
        samples = [
            sampler.logits({INPUT: image[None]}, plan.samples, self.options.seed, level)
            for image, level in zip(
                tqdm(inputs, "Sampling", leave=False, disable=None), levels.tolist(), strict=True
            )
        ]
        variances = torch.from_numpy(levels)[:, None, None, None]
        known = {INPUT: noisy_input(torch.from_numpy(inputs), variances, self.preprocessing)}
        problem = Problem(network, known, None, torch.from_numpy(np.concatenate(samples)))
        return match_sampling(problem, self.likelihood, plan.steps, exact=self.options.exact)

    def after_match(self, match: Match, samples: Tensor, folds: FoldHeads | None) -> Fits:
        """Novelty and the temperatures."""
        probe = cpu_session(Graphs(self.network, self.stem).one_pass("probe", partial(_inner_values, match)))
        feeds = map(self.stem.feeds, self._batches("Running the images", len(self.data)))
        columns = zip(*(probe.run({name: f[name] for name in probe.input_names}) for f in feeds), strict=True)
        found = [torch.from_numpy(np.concatenate(column)) for column in columns]
        plain, means, inputs = Features(*found[:3]), Features(*found[3:6]), HeadInputs(*found[6:])
        if folds:
            mean, variance = (answered := folds.logits(self.data)).mean, answered.variance_or_zero()
            samples += (mean - plain.logits)[: len(samples), None]
            plain = means = plain._replace(logits=mean)
            inputs = inputs._replace(mean=mean, variance=variance)
        fits = {Method.AP2: fit_novelty(means)}
        # With noise only before the last layer, both methods see the same features.
        same = torch.allclose(plain.layers, means.layers, 1e-4, 1e-5)
        fits[Method.AP1] = fits[Method.AP2] if same else fit_novelty(plain)
        quantiles = {method: quantiles_of(distances) for method, (_, distances) in fits.items()}

        def logits(method: Method) -> Iterator[tuple[Tensor, Tensor]]:
            labels = torch.from_numpy(np.asarray(self.data.labels))
            source = samples if method == Method.MC else plain.logits[:, None]
            for rows in torch.arange(len(source)).split(32):
                if method == Method.AP2:
                    mean, deviations = spread_logits(HeadInputs(*(part[rows] for part in inputs)), match.head)
                    yield mean[..., None] + deviations, labels[rows]
                else:
                    yield source[rows].transpose(1, 2), labels[rows]

        calibration = Calibration(
            temperatures={} if self.data.labels is None else temperatures(logits, self.likelihood),
            novelty_quantiles=quantiles[Method.AP2],
            ap1_novelty_quantiles=quantiles[Method.AP1],
            images={"fitting": len(self.data), "sampled": len(samples)},
        )
        unseen = {m: shares_below(distances, quantiles[m]).numpy() for m, (_, distances) in fits.items()}
        return Fits(match, Match(), {m: fit for m, (fit, _) in fits.items()}, calibration, unseen, self.stem)

    def _batches(self, doing: str, images: int) -> Iterator[NDArray[np.float32]]:
        batches = self.data.take(slice(images)).inputs(self.preprocessing, _BATCH)
        yield from tqdm(batches, doing, -(-images // _BATCH), leave=False, disable=None, delay=1)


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
