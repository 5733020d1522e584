"""Runs the stages of calibration, each on its own part of the data."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.bundle.image_manifest import Calibration
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.inference.sampling import Sampler, chunk_rows
from ap2serve.methods import Method
from ap2zoo.calibration.accuracy import damaged_copies
from ap2zoo.calibration.budget import budget
from ap2zoo.calibration.fits import Fits, Match
from ap2zoo.calibration.matching import Problem, match_sampling
from ap2zoo.calibration.observer import Observer
from ap2zoo.calibration.parts import Parts
from ap2zoo.calibration.stages import Evidence, Observed, Stage
from ap2zoo.data.damage import Damage
from ap2zoo.data.images import Pixels
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.likelihood import Likelihood
from ap2zoo.lowering.graphs import Graphs, noisy_input, pixel_precision
from ap2zoo.moments.base import Moments

log = logging.getLogger(__name__)

_NOISE_LEVELS = (0.0001, 0.001, 0.003, 0.01, 0.03)
_NOISE_EFFORT = 0.5
_BATCH = 8


def calibrate(
    network: Network,
    preprocessing: Preprocessing,
    parts: Parts,
    likelihood: Likelihood,
    stages: Sequence[Stage],
    *,
    input_noise: bool = True,
    kept: Fits | None = None,
    exact: bool = False,
    effort: float = 1.0,
    seed: int = 0,
) -> Fits:
    """The images must be ones that the network was not trained on. Without labels, `stages` do not run.

    The matches to sampling are taken from `kept` if it is given.
    """
    fitting, held_out = parts
    runs = _Runs(network, preprocessing, likelihood, exact, seed)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        noise_match = Match()
        if input_noise:
            noise_match = (
                kept.input_noise if kept else runs.match_input_noise(fitting, effort * _NOISE_EFFORT)
            )
        if not anatomy.noise_sources(network):
            return Fits(input_noise=noise_match, calibration=Calibration(images={"fitting": len(fitting)}))
        match, samples = runs.match_own_noise(fitting, effort, kept.own_noise if kept else None)
    log.info("Calibrating on %d fitting and %d held-out images", len(fitting), len(held_out))
    observer = Observer(network, preprocessing, match, fitting)
    calibration = Calibration(
        novelty_quantiles=observer.quantiles[Method.AP2],
        ap1_novelty_quantiles=observer.quantiles[Method.AP1],
        images={"fitting": len(fitting), "sampled": len(samples), "held_out": len(held_out)},
    )
    if fitting.labels is None:
        log.warning(
            "The images have no labels, so the model gets no temperatures, prediction sets or decisions."
        )
    else:
        cost = None if anatomy.has_opaque_stem(network) else anatomy.cost(network)
        copies = damaged_copies(cost, len(fitting), effort)
        observed = observer.fitting(samples), observer.observe(held_out)
        with tqdm(desc="Trying damaged images", total=copies, leave=False, disable=None, delay=1) as bar:

            def damaged(rows: NDArray[np.int64], damage: Damage, level: float) -> Observed:
                bar.update(len(rows))
                return observer.damaged(rows, damage, level)

            evidence = Evidence(likelihood, *observed, damaged, copies)
            for stage in stages:
                fields = {**dict(calibration), **stage(evidence, calibration)}
                calibration = Calibration.model_validate(fields)
    return Fits(match, noise_match, observer.novelty, calibration)


class _Runs:
    """The matches to sampling. Whatever needs no gradient runs in onnxruntime, which is faster."""

    def __init__(
        self, network: Network, preprocessing: Preprocessing, likelihood: Likelihood, exact: bool, seed: int
    ) -> None:
        self._network, self._preprocessing, self._exact, self._seed = network, preprocessing, exact, seed
        self._graphs, self._likelihood = Graphs(network), likelihood
        self._device = choose_device("cpu", torch.get_num_threads())

    def match_own_noise(self, data: Pixels, effort: float, kept: Match | None) -> tuple[Match, Tensor]:
        """The fit, and the sampled logits of the first images of `data`."""
        network, noisy = self._network, anatomy.noisy_nodes(self._network)
        plan = budget(anatomy.cost(network, noisy), network.output.shape[0], len(data), effort)
        log.info(
            "%s %d random samples of each of %d images",
            "Drawing" if kept else "Matching one pass (ap2) to",
            plan.samples,
            plan.images,
        )
        stem, body = Session(self._graphs.mc_stem(), self._device), Session(self._graphs.mc(), self._device)
        sampler = Sampler(body, chunk_rows(anatomy.largest_sampled_activation(network), "cpu"))
        known: list[list[Tensor]] = []
        samples = []
        # The stem's outputs are kept, so that it does not run in every step of the fit.
        batches = data.take(slice(plan.images)).inputs(self._preprocessing, _BATCH)
        for inputs in tqdm(batches, "Sampling", -(-plan.images // _BATCH), leave=False, disable=None):
            outputs = stem.run({INPUT: inputs})
            known.append([torch.from_numpy(output) for output in outputs])
            values = {INPUT: inputs, **dict(zip(stem.output_names, outputs, strict=True))}
            samples.append(sampler.logits(values, plan.samples, self._seed))
        columns = zip(anatomy.stem_outputs(network), zip(*known, strict=True), strict=True)
        logits = torch.from_numpy(np.concatenate(samples))
        problem = Problem(
            network, {name: Moments(torch.cat(parts)) for name, parts in columns}, noisy, logits
        )
        return kept or match_sampling(problem, self._likelihood, plan.steps, exact=self._exact), logits

    def match_input_noise(self, data: Pixels, effort: float) -> Match:
        """One fit for all levels of noise: each image is sampled at one of them."""
        network = self._network
        plan = budget(anatomy.cost(network), network.output.shape[0], len(data), effort)
        log.info(
            "Preparing for requests that give input_variance, with %d samples of each of %d images",
            *(plan.samples, plan.images),
        )
        inputs = self._preprocessing.normalise(data.values[: plan.images])
        levels = np.resize(np.array(_NOISE_LEVELS, np.float32), len(inputs))
        graph = self._graphs.mc_noise(pixel_precision(self._preprocessing))
        sampler = Sampler(
            Session(graph, self._device), chunk_rows(anatomy.largest_activation(network), "cpu")
        )
        samples = [
            sampler.logits({INPUT: image[None]}, plan.samples, self._seed, level)
            for image, level in zip(
                tqdm(inputs, "Sampling", leave=False, disable=None), levels.tolist(), strict=True
            )
        ]
        variances = torch.from_numpy(levels)[:, None, None, None]
        known = {INPUT: noisy_input(torch.from_numpy(inputs), variances, self._preprocessing)}
        problem = Problem(network, known, None, torch.from_numpy(np.concatenate(samples)))
        return match_sampling(problem, self._likelihood, plan.steps, exact=self._exact)
