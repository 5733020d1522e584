"""Trains and measures the networks of section 5.3 and appendix B.6, one a call."""

import json
from dataclasses import asdict, replace

import torch

from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.evaluation import metrics
from ap2zoo.evaluation.layers import diagnose, on_device
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import TorchSampler, run_moments, run_plain
from ap2zoo.moments.base import Moments
from ap2zoo.moments.softmax import log_softmax
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training.freezing import fast_layout
from ap2zoo.training.recipe import Recipe
from benchmarks.papers.runs import RESULTS, Run

# name: architecture, dropout mode, share of the epochs
RUNS = {
    "none": ("all-cnn", "none", 1),
    "standard": ("all-cnn", "standard", 1),
    "analytic": ("all-cnn", "analytic", 1),
    "convpool": ("convpool-cnn-c", "standard", 1 / 3),
}
FORMULAS = {"printed": True, "ours": False}
_BATCH = 500


def result_file(name):
    return RESULTS / f"{name}.json"


def measure(name, data, images, test_images, diagnosed_images, samples, epochs, **choices):
    arch, mode, share = RUNS[name]
    recipe = Recipe.chosen(
        arch,
        images=1,
        dropout_mode=mode,
        epochs=max(round(epochs * share), 1),
        normalisation="analytic",
        optimiser="sgd",
        flip=True,
        shift=2,
        **choices,
    )
    run = Run(name, data, recipe, "auto", images, test_images)
    torch.manual_seed(0)
    found = {"recipe": recipe.model_dump(), "history": run.history}
    layers = {}
    if mode != "none":
        seen = Moments(run.inputs(run.validation, diagnosed_images))
        layers = {
            key: diagnose(run.network, seen, samples, SOFTMAX, paper=paper) for key, paper in FORMULAS.items()
        }
        found["layers"] = {key: asdict(diagnosis) for key, diagnosis in layers.items()}
    if arch == "all-cnn":
        probabilities = _one_pass(run, layers) | (_sampled(run, samples) if layers else {})
        found["test"] = {
            method: metrics.Judged(values.cpu().numpy(), run.test.labels).quality()
            for method, values in probabilities.items()
        }
    result_file(name).write_text(json.dumps(found))


@torch.no_grad()
def _one_pass(run, layers):
    """The temperature and the variance factor come from the validation split."""
    network, output = on_device(run.network, run.device), run.network.output.name
    test = run.inputs(run.test).split(_BATCH)

    def ap1(batches):
        return torch.cat([run_plain(network, {INPUT: batch})[output] for batch in batches])

    seen = ap1(run.inputs(run.validation).split(_BATCH)).cpu()
    temperature = fit_temperature([(seen[..., None], torch.from_numpy(run.validation.labels))], SOFTMAX)
    logits = ap1(test)
    found = {"AP1": logits.softmax(1), "AP1 with a temperature": (logits / temperature).softmax(1)}
    for key, diagnosis in layers.items():
        paper = FORMULAS[key]
        parts = [
            run_moments(replace(network, paper=paper), {INPUT: Moments(batch)})[output] for batch in test
        ]
        mean, variance = torch.cat([x.mean for x in parts]), torch.cat([x.variance for x in parts])
        for method, factor in (("AP2", 1), ("AP2 calibrated", diagnosis.layers[-1].ap2_std_factor)):
            found[f"{method}, {key}"] = log_softmax(Moments(mean, variance / factor**2), paper=paper).exp()
    return found


@torch.no_grad()
def _sampled(run, samples):
    """The smaller counts are the first samples of the larger ones."""
    network, on_gpu = on_device(run.network, run.device), run.device == "cuda"

    @torch.compile(dynamic=False, disable=not on_gpu)
    def sample(batch):
        with torch.autocast(run.device, torch.float16, enabled=on_gpu):
            return run_plain(network, {INPUT: batch}, TorchSampler())[network.output.name].float().softmax(1)

    batches = [fast_layout(batch) for batch in run.inputs(run.test).split(2 * _BATCH if on_gpu else 32)]
    found, total = {}, 0
    for count in range(1, samples + 1):
        total = total + torch.cat([sample(batch).clone() for batch in batches])
        if count in (10, 100, 1000):
            found[f"MC-{count}"] = total / count
    return found
