"""Chooses the stem that is served in a lower precision, and says what that costs."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from ap2serve.bundle.manifest import Precision
from ap2serve.errors import OptionError
from ap2zoo.calibration.batches import in_batches
from ap2zoo.data.images import Pixels
from ap2zoo.errors import ModelError
from ap2zoo.ir import anatomy
from ap2zoo.ir.run import run_plain
from ap2zoo.likelihood import Likelihood
from ap2zoo.lowering.precision import in_float16, in_int8, value_ranges
from ap2zoo.lowering.stem import Stem
from ap2zoo.moments.base import Moments
from ap2zoo.publish.classifier import Classifier

log = logging.getLogger(__name__)

_RANGED_IMAGES, _JUDGED_IMAGES = 32, 256
_HARMLESS_NATS = 0.02  # the divergence from float32, above which more layers are spared
_WORTH_SPARING = 1.25  # a faster graph must diverge this many times as far to be passed over
_MOST_LOST, _MOST_CHANGED = 0.01, 0.05  # shares of the answers: with labels, and without


def served_stem(model: Classifier, data: Pixels, precision: Precision) -> Stem:
    network, likelihood, exact = model.network, model.task.likelihood, model.stem
    if precision == "float32":
        return exact
    if not model.has_own_noise or not exact.stored:
        raise OptionError(
            f"--precision {precision} is for the layers before a model's first noise, and this one has none. "
            "Leave it out."
        )
    data = data.take(slice(_JUDGED_IMAGES))
    seen = value_ranges(exact.graph, data.take(slice(_RANGED_IMAGES)).inputs(model.preprocessing, 1))
    before, tried = _logits(model, data), []
    for graph in (in_int8 if precision == "int8" else in_float16)(exact.graph, seen):
        after = _logits(replace(model, given_stem=(stem := Stem(network, precision, graph))), data)
        nats = float(likelihood.divergence(*map(likelihood.probabilities, (before, after))).mean())
        tried.append((nats, stem, after))
        if nats <= _HARMLESS_NATS:
            break
    least = min(nats for nats, _, _ in tried)
    _, stem, after = next(one for one in tried if not one[0] > max(_WORTH_SPARING * least, _HARMLESS_NATS))
    _judge(precision, before, after, data, likelihood)
    return stem


def _logits(model: Classifier, data: Pixels) -> Tensor:
    if unseen := model.unseen_logits(data):  # a head is too sure of the photos that it was trained on
        return unseen.mean
    network, output = model.network, model.network.output.name

    def run(rows: slice) -> dict[str, Tensor]:
        return {
            output: run_plain(network, model.stem_values(data, rows), only=anatomy.noisy_nodes(network))[
                output
            ]
        }

    return in_batches(run, len(data), f"Trying {model.stem.precision}")[output]


def _judge(precision: str, before: Tensor, after: Tensor, data: Pixels, likelihood: Likelihood) -> None:
    """Refuses a loss that chance cannot explain."""

    def right(logits: Tensor, labels: Tensor) -> Tensor:
        return likelihood.judged(Moments(logits), labels)[0].float()

    lost, allowed = 1 - right(after, likelihood.predicted(before)), _MOST_CHANGED
    cost = f"{precision} changes {lost.mean():.1%} of float32's answers to {len(data)} fitting images"
    if data.labels is not None:
        was, now = (right(logits, torch.from_numpy(data.labels)) for logits in (before, after))
        lost, allowed = was - now, _MOST_LOST
        cost += f", and takes their accuracy from {was.mean():.1%} to {now.mean():.1%}"
    if not after.isfinite().all() or lost.mean() - 2 * lost.std() / math.sqrt(len(lost)) > allowed:
        raise ModelError(f"Nothing was written, because {cost}. Leave --precision out for this model.")
    log.info("%s.", cost)
