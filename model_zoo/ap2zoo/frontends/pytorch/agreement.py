"""Compares the exported network with the model itself, in evaluation mode."""

from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ap2serve.bundle.preprocessing import Preprocessing
from ap2zoo.errors import ModelError, explained
from ap2zoo.frontends.pytorch.capture import class_scores, private_copy
from ap2zoo.frontends.pytorch.draws import NoiseOff
from ap2zoo.ir.anatomy import has_steps
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_plain
from ap2zoo.lowering.stem import cpu_session, recording

TOLERANCE = 1e-4
_LOG_TOLERANCE = 1e-3  # a saturated softmax would hide any difference, so its logarithm is compared too
_SMALLEST = 1e-30
_SMALLEST_SIGMOID = 1e-4  # onnxruntime's is off by 1e-7, however small its result

Outputs = Literal["softmax", "sigmoid logits", "sigmoids"]  # of a model; a softmax may be applied or not


def check_agreement(
    model: nn.Module,
    network: Network,
    preprocessing: Preprocessing,
    pixels: NDArray[np.uint8],
    outputs: Outputs,
) -> float:
    """The largest difference of a probability."""
    inputs = preprocessing.normalise(pixels)
    scores = own_scores(model, torch.tensor(inputs))
    recorder, recorded = recording(network)
    values = run_plain(recorded, {INPUT: recorder.input(INPUT, ["images", *network.input_shape])})
    session = cpu_session(recorder.finish("probe", {"logits": values[network.output.name]}))
    logits = torch.from_numpy(session.run({INPUT: inputs})[0])
    found, expected = (values.numpy() for values in _probabilities(logits, scores, outputs))
    if not np.isfinite(expected).all():
        raise ModelError("The model gives values that are not finite. Are its weights whole?")
    if has_steps(network) and found.shape == expected.shape:  # one image may have met a step
        others = np.abs(found - expected).max(1).argsort()[:-1]
        found, expected = found[others], expected[others]
    gap = float(np.abs(found - expected).max()) if found.shape == expected.shape else 1.0
    if not gap <= TOLERANCE or _log_gap(found, expected) > _LOG_TOLERANCE:
        raise ModelError(
            f"Nothing was written, because the export disagrees with the model in evaluation mode: "
            f"probabilities differ by {gap:.2g}. Between train() and eval(), the model may differ only in "
            "batch norm and its noise, and evaluation mode must give each draw its mean."
        )
    return gap


@torch.no_grad()
def own_scores(model: nn.Module, inputs: Tensor) -> Tensor:
    """A row for each input, with the model's noise off."""
    clone = private_copy(model)
    clone.eval()
    with explained("The model fails in evaluation mode"), torch.random.fork_rng(devices=[]), NoiseOff():
        return class_scores(clone(inputs.clone())).float().reshape(len(inputs), -1)


def _probabilities(logits: Tensor, scores: Tensor, outputs: Outputs) -> tuple[Tensor, Tensor]:
    """From the network's logits, and from the model's scores."""
    if outputs == "softmax":
        normalised = bool((scores >= 0).all()) and torch.allclose(scores.sum(-1), torch.ones(()), atol=1e-4)
        return logits.softmax(1), scores if normalised else scores.softmax(1)
    if scores.shape[1] == 1:
        logits = logits.diff(dim=1)
    if outputs == "sigmoids":
        return logits.sigmoid().clamp_min(_SMALLEST_SIGMOID), scores.clamp_min(_SMALLEST_SIGMOID)
    return torch.cat([logits, -logits], 1).sigmoid(), torch.cat([scores, -scores], 1).sigmoid()


def _log_gap(found: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    logs, true_logs = (np.log(np.maximum(values, _SMALLEST)) for values in (found, expected))
    # Sigmoids may all be 1, where a softmax has some probability of at most a half.
    return float(np.abs(logs - true_logs).max() / max(np.abs(true_logs).max(), np.log(2)))
