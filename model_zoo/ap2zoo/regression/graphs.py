"""A regression network's outputs by each method: in torch, and recorded from the same code as ONNX graphs."""

import onnx
import torch
from torch import Tensor

from ap2serve.format.graphs import CHECK_SAMPLES, CHECK_SEED
from ap2serve.inference.sampling import sample_keys
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.op import Sampler
from ap2zoo.ir.run import run_moments, run_plain
from ap2zoo.lowering.graphs import Graphs
from ap2zoo.moments.base import Moments
from ap2zoo.publish.reference import ReplayedNoise


def ap1_outputs(network: Network, inputs: Tensor) -> dict[str, Tensor]:
    return {"mean": run_plain(network, {INPUT: inputs})[network.output.name]}


def ap2_outputs(network: Network, inputs: Tensor) -> dict[str, Tensor]:
    """E(ŷ) and Var(ŷ) under dropout, in one pass."""
    output = run_moments(network, {INPUT: Moments(inputs)})[network.output.name]
    return {"mean": output.mean, "variance": output.variance_or_zero()}


def sampled_outputs(network: Network, inputs: Tensor, samples: int, sampler: Sampler) -> dict[str, Tensor]:
    outputs = run_plain(network, {INPUT: inputs.repeat_interleave(samples, 0)}, sampler)[network.output.name]
    variance, mean = torch.var_mean(outputs.unflatten(0, (-1, samples)), 1, correction=0)
    return {"mean": mean, "variance": variance}


@torch.no_grad()
def expected_outputs(network: Network, inputs: Tensor) -> dict[str, Tensor]:
    """What the graphs must give, by `family/field`. Samples are drawn under the graphs' own masks."""
    noise = ReplayedNoise(sample_keys(inputs.numpy(), CHECK_SEED, range(CHECK_SAMPLES)).ravel())
    outputs = {
        "ap1": ap1_outputs(network, inputs),
        "ap2": ap2_outputs(network, inputs),
        "mc": sampled_outputs(network, inputs, CHECK_SAMPLES, noise),
    }
    return {f"{family}/{field}": value for family, out in outputs.items() for field, value in out.items()}


class RegressionGraphs(Graphs):
    """The sampling graphs are a classifier's, and the other two stop before the softmax."""

    def __init__(self, network: Network) -> None:
        self._network, self.stored = network, {}

    def all(self) -> list[onnx.ModelProto]:
        models = [self.mc_stem(), self.mc()]
        for name, outputs in (("ap1", ap1_outputs), ("ap2", ap2_outputs)):
            recorder, network = self._start()
            models.append(self._finish(recorder, name, outputs(network, self._images(recorder))))
        return models
