"""Runs the stages of calibration, each on its own part of the data."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ap2serve.internal import (
    Calibration,
    Preprocessing,
    Sampler,
    Session,
    choose_device,
    chunk_rows,
)
from ap2zoo.calibration.budget import budget
from ap2zoo.calibration.fits import Fits, Match
from ap2zoo.calibration.head import head_inputs
from ap2zoo.calibration.matching import Problem, match_sampling
from ap2zoo.calibration.novelty import fit_novelty, novelty_features
from ap2zoo.calibration.parts import Parts
from ap2zoo.calibration.stages import Evidence, Observed, Stage
from ap2zoo.data.images import Pixels
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_moments, run_plain
from ap2zoo.likelihood import Likelihood
from ap2zoo.lowering.graphs import Graphs, Scope, noisy_input, pixel_precision
from ap2zoo.moments.base import Moments

log = logging.getLogger(__name__)

_NOISE_LEVELS = (0.0001, 0.001, 0.003, 0.01, 0.03)
_NOISE_EFFORT = 0.5


def calibrate(
    network: Network,
    preprocessing: Preprocessing,
    parts: Parts,
    likelihood: Likelihood,
    stages: Sequence[Stage],
    *,
    input_noise: bool = True,
    exact: bool = False,
    effort: float = 1.0,
    seed: int = 0,
) -> Fits:
    """The images must be ones that the network was not trained on. Without labels, `stages` do not run."""
    fitting, held_out = parts
    runs = _Runs(network, preprocessing, likelihood, exact, seed)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        noise_match = runs.match_input_noise(fitting, effort * _NOISE_EFFORT) if input_noise else Match()
        if not anatomy.noise_sources(network):
            return Fits(input_noise=noise_match, calibration=Calibration(images={"fitting": len(fitting)}))
        match, samples = runs.match_own_noise(fitting, effort)
    seen = runs.observe(fitting, match)
    # Predicted classes serve as well as labels, and are there without them.
    novelty, quantiles = fit_novelty(seen["novelty"], seen["mean"].argmax(1))
    counts = {"fitting": len(fitting), "sampled": len(samples), "held_out": len(held_out)}
    calibration = Calibration(novelty_quantiles=quantiles, images=counts)
    if fitting.labels is not None:
        evidence = Evidence(
            likelihood,
            Observed(torch.from_numpy(fitting.labels), seen, match.head, samples),
            Observed(
                torch.from_numpy(np.asarray(held_out.labels)), runs.observe(held_out, match), match.head
            ),
        )
        for stage in stages:
            calibration = Calibration.model_validate({**dict(calibration), **stage(evidence, calibration)})
    return Fits(match, noise_match, novelty, calibration)


class _Runs:
    """All that runs the network. Whatever needs no gradient runs in onnxruntime, which is faster."""

    def __init__(
        self, network: Network, preprocessing: Preprocessing, likelihood: Likelihood, exact: bool, seed: int
    ) -> None:
        self._network, self._preprocessing, self._exact, self._seed = network, preprocessing, exact, seed
        self._graphs, self._likelihood = Graphs(network), likelihood
        self._device = choose_device("cpu", torch.get_num_threads())

    def match_own_noise(self, data: Pixels, effort: float) -> tuple[Match, Tensor]:
        """The fit, and the sampled logits of the first images of `data`."""
        network, noisy = self._network, anatomy.noisy_nodes(self._network)
        plan = budget(anatomy.cost(network, noisy), network.output.shape[0], len(data), effort)
        log.info("Matching AP2 to %d samples of each of %d images", plan.samples, plan.images)
        stem, body = Session(self._graphs.mc_stem(), self._device), Session(self._graphs.mc(), self._device)
        sampler = Sampler(body, chunk_rows(anatomy.largest_sampled_activation(network), "cpu"))
        known: list[list[Tensor]] = []
        samples = []
        # The stem's outputs are kept, so that it does not run in every step of the fit.
        for inputs in data.take(slice(plan.images)).inputs(self._preprocessing):
            outputs = stem.run({INPUT: inputs})
            known.append([torch.from_numpy(output) for output in outputs])
            values = {INPUT: inputs, **dict(zip(stem.output_names, outputs, strict=True))}
            samples.append(sampler.logits(values, plan.samples, self._seed))
        columns = zip(anatomy.stem_outputs(network), zip(*known, strict=True), strict=True)
        logits = torch.from_numpy(np.concatenate(samples))
        problem = Problem(
            network, {name: Moments(torch.cat(parts)) for name, parts in columns}, noisy, logits
        )
        return match_sampling(problem, self._likelihood, plan.steps, exact=self._exact), logits

    def match_input_noise(self, data: Pixels, effort: float) -> Match:
        """One fit for all levels of noise: each image is sampled at one of them."""
        network = self._network
        plan = budget(anatomy.cost(network), network.output.shape[0], len(data), effort)
        log.info(
            "Matching AP2 under input noise to %d samples of each of %d images", plan.samples, plan.images
        )
        inputs = self._preprocessing.normalise(data.values[: plan.images])
        levels = np.resize(np.array(_NOISE_LEVELS, np.float32), len(inputs))
        graph = self._graphs.mc_noise(pixel_precision(self._preprocessing))
        sampler = Sampler(
            Session(graph, self._device), chunk_rows(anatomy.largest_activation(network), "cpu")
        )
        samples = [
            sampler.logits({INPUT: image[None]}, plan.samples, self._seed, level)
            for image, level in zip(inputs, levels.tolist(), strict=True)
        ]
        variances = torch.from_numpy(levels)[:, None, None, None]
        known = {INPUT: noisy_input(torch.from_numpy(inputs), variances, self._preprocessing)}
        problem = Problem(network, known, None, torch.from_numpy(np.concatenate(samples)))
        return match_sampling(problem, self._likelihood, plan.steps, exact=self._exact)

    def observe(self, data: Pixels, match: Match) -> dict[str, Tensor]:
        """For each image: the head's inputs, the features for novelty, and the plain network's logits."""

        def read(network: Network, inputs: Tensor, scope: Scope) -> dict[str, Tensor]:
            values = run_moments(network, {INPUT: Moments(inputs)}, match.tuning)
            stem = {name: values[name].mean for name in anatomy.stem_outputs(network)}
            plain = run_plain(network, stem, only=anatomy.noisy_nodes(network))[network.output.name]
            novelty = novelty_features(network, values)
            return {**head_inputs(network, values)._asdict(), "novelty": novelty, "plain": plain}

        session = Session(self._graphs.one_pass("probe", read), self._device)
        columns = zip(
            *(session.run({INPUT: inputs}) for inputs in data.inputs(self._preprocessing)), strict=True
        )
        return dict(
            zip(session.output_names, (torch.from_numpy(np.concatenate(c)) for c in columns), strict=True)
        )
