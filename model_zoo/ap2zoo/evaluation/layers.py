"""How close uncalibrated AP1 and AP2 stay to sampling, layer by layer: the paper's Tables 1, 2 and B.1."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ap2zoo.evaluation.tables import Table
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.op import OPS, Moving
from ap2zoo.ir.run import TorchSampler, run_moments, run_plain
from ap2zoo.likelihood import Likelihood
from ap2zoo.moments.base import Moments

_VALUES_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 26}  # of the largest layer
_STILL_BELOW = 1e-3  # of a layer's mean σ*; the ratio of two such deviations says nothing


@dataclass(frozen=True)
class LayerErrors:
    """Averages over a layer's units and over the images. The errors of means are in units of `sampled_std`."""

    name: str
    op: str
    sampled_std: float  # σ*
    ap1_mean_error: float | None  # None, like the next two, where no sample differed
    ap2_mean_error: float | None
    ap2_std_factor: float | None  # the geometric mean of σ/σ*


@dataclass(frozen=True)
class Diagnosis:
    layers: list[LayerErrors]
    ap1_kl: float  # from the sampled class probabilities
    ap2_kl: float

    def table(self, title: str, ending: str) -> Table:
        rows = [["layer", "op", "σ*", "AP1 mean error", "AP2 mean error", "AP2 σ/σ*"]]
        for layer in self.layers:
            errors = layer.ap1_mean_error, layer.ap2_mean_error, layer.ap2_std_factor
            cells = ("-" if error is None else f"{error:.2f}" for error in errors)
            rows.append([layer.name, layer.op, f"{layer.sampled_std:.3g}", *cells])
        return Table(title, [*rows, [ending, "KL", "", f"{self.ap1_kl:.2g}", f"{self.ap2_kl:.2g}", ""]])


class _Sampled(NamedTuple):
    means: dict[str, Tensor]
    stds: dict[str, Tensor]
    probabilities: Tensor


@torch.no_grad()
def diagnose(
    network: Network, inputs: Moments, samples: int, likelihood: Likelihood, *, paper: bool = False
) -> Diagnosis:
    """Runs on the device of `inputs`, whose variance is the input noise. Uses torch's global generator."""
    network = replace(on_device(network, inputs.mean.device), paper=paper or network.paper)
    noisy = anatomy.noisy_nodes(network) if inputs.variance is None else {node.name for node in network.nodes}
    repeating = {name for name, op in OPS.items() if isinstance(op, Moving) and op.keeps_all}
    shown = [node for node in network.nodes if node.name in noisy and node.op not in repeating]
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    divergences = torch.zeros(2)
    for index in tqdm(range(len(inputs.mean)), "Sampling", leave=False, disable=None):
        image = inputs.map(lambda values: values[index : index + 1])  # noqa: B023
        ap1 = run_plain(network, {INPUT: image.mean})
        ap2 = run_moments(network, {INPUT: image})
        sampled = _sample(network, image, ap1, noisy, samples, likelihood)
        for name in (node.name for node in shown):
            totals[name] = totals[name] + _sums(ap1[name], ap2[name], sampled.means[name], sampled.stds[name])
        output = network.output.name
        estimates = torch.cat(
            [likelihood.log_outcomes(logits, network.paper) for logits in (Moments(ap1[output]), ap2[output])]
        )
        truth = sampled.probabilities
        divergences += (torch.xlogy(truth, truth) - truth * estimates).sum(1).cpu()
    layers = [_averages(node.name, node.op, totals[node.name]) for node in shown]
    return Diagnosis(layers, *(divergences / len(inputs.mean)).tolist())


def on_device(network: Network, device: torch.device | str) -> Network:
    return replace(network, weights={key: weight.to(device) for key, weight in network.weights.items()})


def _sample(
    network: Network,
    image: Moments,
    ap1: dict[str, Tensor],
    noisy: set[str],
    samples: int,
    likelihood: Likelihood,
) -> _Sampled:
    """Sums are taken about AP1's values, so that a small variance is not the difference of two large numbers."""
    first, second = ({name: torch.zeros_like(ap1[name]) for name in noisy} for _ in range(2))
    probabilities = torch.zeros_like(likelihood.log_outcomes(Moments(ap1[network.output.name])))
    at_once = max(_VALUES_AT_ONCE[image.mean.device.type] // anatomy.largest_activation(network), 1)
    for count in map(len, torch.arange(samples).split(at_once)):
        known = {name: ap1[name].repeat_interleave(count, 0) for name in anatomy.read_by(network, noisy)}
        if image.variance is not None:
            known[INPUT] = known[INPUT] + torch.randn_like(known[INPUT]) * image.variance.sqrt()
        values = run_plain(network, known, TorchSampler(), only=noisy)
        for name in noisy:
            deviations = values[name] - ap1[name]
            first[name] += deviations.sum(0)
            second[name] += deviations.square().sum(0)
        probabilities += likelihood.log_outcomes(Moments(values[network.output.name])).exp().sum(0)
    means = {name: ap1[name] + first[name] / samples for name in noisy}
    squares = {name: (second[name] - first[name].square() / samples).clamp_min(0) for name in noisy}
    return _Sampled(
        means, {name: (squares[name] / (samples - 1)).sqrt() for name in noisy}, probabilities / samples
    )


def _sums(ap1: Tensor, ap2: Moments, mean: Tensor, std: Tensor) -> Tensor:
    floor = _STILL_BELOW * std.mean()
    moving = std > floor
    log_ratios = (ap2.variance_or_zero().sqrt().maximum(floor) / std).log().where(moving, 0)
    terms = torch.ones_like(std), std, (ap1 - mean).abs(), (ap2.mean - mean).abs(), log_ratios, moving
    return torch.stack([term.sum(dtype=torch.float64) for term in terms])


def _averages(name: str, op: str, sums: Tensor) -> LayerErrors:
    units, std, ap1, ap2, log_ratios, moving = sums.cpu()
    if not moving:
        return LayerErrors(name, op, 0.0, None, None, None)
    return LayerErrors(
        name, op, *map(float, (std / units, ap1 / std, ap2 / std, (log_ratios / moving).exp()))
    )
