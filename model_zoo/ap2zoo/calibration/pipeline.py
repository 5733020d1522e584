"""Runs the stages of calibration, each on its own part of the data."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.inference.sampling import Sampler, chunk_rows
from ap2serve.tasks.classification import class_scores
from ap2serve.tasks.image_task import Calibration
from ap2zoo.calibration.budget import budget
from ap2zoo.calibration.fits import Fits, Match
from ap2zoo.calibration.head import HeadInputs, head_inputs, spread_logits
from ap2zoo.calibration.matching import Problem, match_sampling
from ap2zoo.calibration.novelty import fit_novelty, novelty_features
from ap2zoo.calibration.parts import Parts
from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.data.images import Pixels
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_moments, run_plain
from ap2zoo.lowering.graphs import Graphs, noisy_input
from ap2zoo.moments.base import Moments

log = logging.getLogger(__name__)

_NOISE_LEVELS = (0.0001, 0.001, 0.003, 0.01, 0.03)
_NOISE_EFFORT = 0.5
_BATCH = 32

# A method's logits (images, classes, samples), a batch at a time, each with its rows in the data.
_Logits = Iterator[tuple[Tensor, Tensor]]


def calibrate(
    network: Network,
    preprocessing: Preprocessing,
    parts: Parts,
    *,
    input_noise: bool = True,
    exact: bool = False,
    effort: float = 1.0,
    seed: int = 0,
) -> Fits:
    """The images must be ones that the network was not trained on. Without labels, only the first stage runs."""
    fitting, held_out = parts
    stages = _Stages(network, preprocessing, exact, seed)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        noise_match = stages.match_input_noise(fitting, effort * _NOISE_EFFORT) if input_noise else Match()
        if not anatomy.noise_sources(network):
            return Fits(input_noise=noise_match, calibration=Calibration(images={"fitting": len(fitting)}))
        match, samples = stages.match_own_noise(fitting, effort)
    seen = stages.observe(fitting, match)
    # Predicted classes serve as well as labels, and are there without them.
    novelty, quantiles = fit_novelty(seen["novelty"], seen["mean"].argmax(1))
    temperatures, scores = {}, {}
    if fitting.labels is not None:
        labels = torch.from_numpy(fitting.labels)
        sampled = ((samples[rows].transpose(1, 2), rows) for rows in torch.arange(len(samples)).split(_BATCH))
        for method, batches in {**_one_pass_logits(seen, match), "mc": sampled}.items():
            temperatures[method] = fit_temperature((logits, labels[rows]) for logits, rows in batches)
        for method, batches in _one_pass_logits(stages.observe(held_out, match), match).items():
            scores[method] = _conformal_scores(batches, temperatures[method], held_out)
    counts = {"fitting": len(fitting), "sampled": len(samples), "held_out": len(held_out)}
    calibration = Calibration(
        temperatures=temperatures, conformal_scores=scores, novelty_quantiles=quantiles, images=counts
    )
    return Fits(match, noise_match, novelty, calibration)


def _one_pass_logits(seen: Mapping[str, Tensor], match: Match) -> dict[str, _Logits]:
    batches = torch.arange(len(seen["mean"])).split(_BATCH)

    def ap2() -> _Logits:
        for rows in batches:
            inputs = HeadInputs(*(seen[field][rows] for field in HeadInputs._fields))
            mean, deviations = spread_logits(inputs, match.head)
            yield mean[..., None] + deviations, rows

    return {"ap1": ((seen["plain"][rows, :, None], rows) for rows in batches), "ap2": ap2()}


def _conformal_scores(batches: _Logits, temperature: float, data: Pixels) -> list[float]:
    probabilities = torch.cat([(logits / temperature).softmax(1).mean(2) for logits, _ in batches])
    scores = class_scores(probabilities.numpy())[np.arange(len(data)), data.labels]
    # Rounded up, so that rounding can only widen a set.
    return sorted((np.ceil(scores * 1e7) / 1e7).tolist())


class _Stages:
    """The stages that run the network. Whatever needs no gradient runs in onnxruntime, which is faster."""

    def __init__(self, network: Network, preprocessing: Preprocessing, exact: bool, seed: int) -> None:
        self._network, self._preprocessing, self._exact, self._seed = network, preprocessing, exact, seed
        self._graphs = Graphs(network, preprocessing)
        self._device = choose_device("cpu", torch.get_num_threads())
        self._rows = chunk_rows(anatomy.largest_activation(network), "cpu")

    def match_own_noise(self, data: Pixels, effort: float) -> tuple[Match, Tensor]:
        """The fit, and the sampled logits of the first images of `data`."""
        network, noisy = self._network, anatomy.noisy_nodes(self._network)
        plan = budget(anatomy.cost(network, noisy), network.output.shape[0], len(data), effort)
        log.info("Matching AP2 to %d samples of each of %d images", plan.samples, plan.images)
        stem, body = Session(self._graphs.mc_stem(), self._device), Session(self._graphs.mc(), self._device)
        sampler = Sampler(stem, body, self._rows)
        known: list[list[Tensor]] = []
        samples = []
        # The stem's outputs are kept, so that it does not run in every step of the fit.
        for inputs in data.take(slice(plan.images)).inputs(self._preprocessing):
            outputs = stem.run({INPUT: inputs})
            known.append([torch.from_numpy(output) for output in outputs])
            samples.append(sampler.logits(inputs, plan.samples, self._seed, stem_outputs=outputs))
        columns = zip(anatomy.stem_outputs(network), zip(*known, strict=True), strict=True)
        logits = torch.from_numpy(np.concatenate(samples))
        problem = Problem(
            network, {name: Moments(torch.cat(parts)) for name, parts in columns}, noisy, logits
        )
        return match_sampling(problem, plan.steps, exact=self._exact), logits

    def match_input_noise(self, data: Pixels, effort: float) -> Match:
        """One fit for all levels of noise: each image is sampled at one of them."""
        network = self._network
        plan = budget(anatomy.cost(network), network.output.shape[0], len(data), effort)
        log.info(
            "Matching AP2 under input noise to %d samples of each of %d images", plan.samples, plan.images
        )
        inputs = self._preprocessing.normalise(data.values[: plan.images])
        levels = np.resize(np.array(_NOISE_LEVELS, np.float32), len(inputs))
        sampler = Sampler(None, Session(self._graphs.mc_noise(), self._device), self._rows)
        samples = [
            sampler.logits(image[None], plan.samples, self._seed, level)
            for image, level in zip(inputs, levels.tolist(), strict=True)
        ]
        variances = torch.from_numpy(levels)[:, None, None, None]
        known = {INPUT: noisy_input(torch.from_numpy(inputs), variances, self._preprocessing)}
        problem = Problem(network, known, None, torch.from_numpy(np.concatenate(samples)))
        return match_sampling(problem, plan.steps, exact=self._exact)

    def observe(self, data: Pixels, match: Match) -> dict[str, Tensor]:
        """For each image: the head's inputs, the features for novelty, and the plain network's logits."""

        def read(network: Network, inputs: Tensor) -> dict[str, Tensor]:
            values = run_moments(network, {INPUT: Moments(inputs)}, match.tuning)
            stem = {name: values[name].mean for name in anatomy.stem_outputs(network)}
            plain = run_plain(network, stem, only=anatomy.noisy_nodes(network))[network.output.name]
            novelty = novelty_features(network, values)
            return {**head_inputs(network, values)._asdict(), "novelty": novelty, "plain": plain}

        session = Session(self._graphs.probe(read), self._device)
        columns = zip(
            *(session.run({INPUT: inputs}) for inputs in data.inputs(self._preprocessing)), strict=True
        )
        return dict(
            zip(session.output_names, (torch.from_numpy(np.concatenate(c)) for c in columns), strict=True)
        )
