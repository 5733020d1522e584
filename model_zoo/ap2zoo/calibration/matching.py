"""Fits an AP2 pass to samples of the same network. Needs no labels.

A transformer's layers are levelled beforehand. Then the layers' corrections and the head are fitted together;
then the head alone, which is far cheaper.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ap2zoo.calibration.factorising import factorisable
from ap2zoo.calibration.head import Head, HeadInputs, blended, head_inputs, initial_head, spread_logits
from ap2zoo.calibration.levelling import levelled, most_images
from ap2zoo.calibration.mismatch import mismatch, targets_of
from ap2zoo.calibration.tied_head import tied_head
from ap2zoo.ir.anatomy import noise_sources
from ap2zoo.ir.network import Network
from ap2zoo.ir.op import OPS
from ap2zoo.ir.run import UNTUNED, Tuning, bind, run_moments
from ap2zoo.likelihood import Likelihood
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.moments.noise import PATCHY_COHERENCE
from ap2zoo.ops.noise import CENTRED_DROPOUT
from ap2zoo.ops.posterior import POSTERIOR

_BODY_RATE, _HEAD_RATE, _HEAD_DECAY = 0.03, 0.004, 0.05
_TIED_RATE, _MOST_TIED_STEPS = 0.001, 600
_IMAGES_FOR_EQUAL_SHARES, _MOST_IMAGES_FOR_TIED = 500, 1000
_HEAD_TITLE = "Fitting the logits' correlation"
_SHIFT_UNIT = 0.05  # of a channel's standard deviation
_HELD_OUT_SHARE = 0.1
_CHECKS = 10
_HARMLESS_ERROR = 0.05

_Groups = Sequence[tuple[Sequence[Tensor], float, float]]  # tensors, with their learning rate and decay


class Match(NamedTuple):
    """What makes one AP2 graph agree with sampling. The default is the paper's AP2, with independent logits."""

    tuning: Tuning = UNTUNED
    head: Head | None = None


class Steps(NamedTuple):
    body: int
    body_batch: int
    head: int
    head_batch: int
    levelled_images: int = 32


@dataclass(frozen=True)
class Problem:
    """`known` feeds the nodes in `only`, and `samples` are the logits (images, samples, classes) to match."""

    network: Network
    known: Mapping[str, Moments]
    only: Collection[str] | None
    samples: Tensor

    def known_of(self, rows: Tensor) -> dict[str, Moments]:
        return {name: moments.map(lambda values: values[rows]) for name, moments in self.known.items()}

    def run(self, rows: Tensor, tuning: Tuning) -> dict[str, Moments]:
        return run_moments(self.network, self.known_of(rows), tuning, only=self.only)

    @torch.no_grad()
    def head_inputs(self, rows: Tensor, tuning: Tuning, batch: int) -> HeadInputs:
        parts = [head_inputs(self.network, self.run(part, tuning)) for part in rows.split(batch)]
        return HeadInputs(*map(torch.cat, zip(*parts, strict=True)))

    def needs_match(self, batch: int) -> bool:
        """Whether the logits' deviations are on the whole clearly unlike those of the samples."""
        variance = self.head_inputs(torch.arange(len(self.samples)), UNTUNED, batch).variance
        error = (variance.sqrt().sum() / self.samples.std(1).sum() - 1).abs()
        return bool(error.isfinite() and error > _HARMLESS_ERROR)


def match_sampling(problem: Problem, likelihood: Likelihood, steps: Steps, *, exact: bool = False) -> Match:
    """Uses torch's global generator. The images must come in random order."""
    rows = torch.arange(len(problem.samples))
    if problem.only and {node.op for node in noise_sources(problem.network)} <= {POSTERIOR, CENTRED_DROPOUT}:
        # The logits are Gaussian and their variances exact, so only their correlation is wanted.
        first = rows[: 8 * steps.body_batch]
        inputs = problem.head_inputs(first, UNTUNED, steps.body_batch)
        return Match(UNTUNED, initial_head(inputs, problem.samples[first], final=True))
    targets = targets_of(problem.samples, likelihood)
    with torch.no_grad():
        example = problem.run(rows[: steps.body_batch], UNTUNED)
    levelled_images = min(steps.levelled_images, most_images(problem.network))
    settled = levelled(problem.network, problem.known_of(rows[-levelled_images:]), problem.only)
    corrections = _Corrections(problem.network, example, settled)
    factorised = (
        [] if exact else factorisable(problem.network, partial(problem.run, rows[: steps.body_batch]))
    )
    first = rows[: 8 * steps.body_batch]
    head = initial_head(problem.head_inputs(first, Tuning(settled), steps.body_batch), problem.samples[first])
    held_out, fitting = rows.tensor_split([math.ceil(_HELD_OUT_SHARE * len(rows))])

    def loss_of(inputs: HeadInputs, head: Head, batch: Tensor) -> Tensor:
        return mismatch(*spread_logits(inputs, head), targets.take(batch), likelihood)

    def joint_loss(batch: Tensor) -> Tensor:
        values = problem.run(batch, Tuning(corrections.current(), factorised))
        return loss_of(head_inputs(problem.network, values), head, batch)

    # The head's weights wait for the second stage: these few images would not pin them down.
    biases = [weight for weight in head.fitted() if weight.ndim == 1]
    groups: _Groups = [(corrections.free(), _BODY_RATE, 0.0), (biases, _HEAD_RATE, 0.0)]
    _descend(joint_loss, groups, fitting, steps.body_batch, steps.body, "Fitting the layers")
    with torch.no_grad():
        tuning = Tuning(corrections.current(), factorised)
    inputs = problem.head_inputs(rows, tuning, steps.body_batch)

    def head_loss(head: Head, batch: Tensor) -> Tensor:
        return loss_of(HeadInputs(*(part[batch] for part in inputs)), head, batch)

    tied = tied_head(problem.network, inputs, head) if len(fitting) <= _MOST_IMAGES_FOR_TIED else None
    free = _fit_head(head, head_loss, fitting, held_out, steps)
    if tied is None:
        return Match(tuning, free)
    # The two err differently, and a few held-out images could not tell which is better.
    share = len(fitting) / (len(fitting) + _IMAGES_FOR_EQUAL_SHARES)
    groups, count = [(tied.fitted(), _TIED_RATE, 0.0)], min(steps.head, _MOST_TIED_STEPS)
    _descend(
        lambda batch: head_loss(tied.head(), batch), groups, fitting, steps.head_batch, count, _HEAD_TITLE
    )
    return Match(tuning, blended(tied.head().copied(), free, share))


def _fit_head(
    head: Head, loss: Callable[[Head, Tensor], Tensor], fitting: Tensor, held_out: Tensor, steps: Steps
) -> Head:
    """Returns the head that did best on the held-out images, so that few images cannot overfit it."""
    tried: list[tuple[float, Head]] = []

    @torch.no_grad()
    def judge(step: int) -> None:
        if step == 0 or (steps.head - step) % math.ceil(steps.head / _CHECKS) == 0:
            total = sum(float(loss(head, batch)) * len(batch) for batch in held_out.split(steps.head_batch))
            tried.append((total, head.copied()))

    judge(0)
    groups = [(head.fitted(), _HEAD_RATE, _HEAD_DECAY)]
    _descend(partial(loss, head), groups, fitting, steps.head_batch, steps.head, _HEAD_TITLE, judge)
    return min(tried, key=lambda entry: entry[0])[1]


def _descend(
    loss: Callable[[Tensor], Tensor],
    groups: _Groups,
    rows: Tensor,
    batch: int,
    steps: int,
    title: str,
    after_step: Callable[[int], None] = lambda step: None,
) -> None:
    """Adam, with the rates falling to zero."""
    weights = [weight.requires_grad_() for tensors, _, _ in groups for weight in tensors]
    settings = [{"params": tensors, "lr": rate, "weight_decay": decay} for tensors, rate, decay in groups]
    optimiser = torch.optim.AdamW(settings, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    for step in tqdm(range(1, steps + 1), title, leave=False, disable=None):
        optimiser.zero_grad()
        loss(rows[torch.randperm(len(rows))[:batch]]).backward()
        if torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            optimiser.step()
        schedule.step()
        after_step(step)


class _Corrections:
    """Free parameters, zero at first, and the corrections that they stand for, beside the `settled` ones."""

    def __init__(
        self, network: Network, example: Mapping[str, Moments], settled: dict[str, Correction]
    ) -> None:
        self._settled = settled
        self._neutral: dict[str, Correction] = {}
        self._shift_units: dict[str, float] = {}
        for site, node in enumerate(network.nodes):
            neutral, output = OPS[node.op].neutral_correction, example.get(node.name)
            if neutral and output and output.variance is not None and node.name not in settled:
                start = neutral(bind(network, site), *(example[name] for name in node.inputs))
                if node.op == "conv2d" and start.coherence is not None:
                    start = start._replace(coherence=start.coherence.clamp_max(PATCHY_COHERENCE))
                self._neutral[node.name] = start
                self._shift_units[node.name] = _SHIFT_UNIT * float(output.variance.mean().sqrt())
        self._free = {
            name: {
                role: torch.zeros_like(value)
                for role, value in neutral._asdict().items()
                if value is not None
            }
            for name, neutral in self._neutral.items()
        }

    def free(self) -> list[Tensor]:
        return [value for roles in self._free.values() for value in roles.values()]

    def current(self) -> dict[str, Correction]:
        return self._settled | {
            name: Correction(**{role: self._bounded(name, role, value) for role, value in roles.items()})
            for name, roles in self._free.items()
        }

    def _bounded(self, name: str, role: str, free: Tensor) -> Tensor:
        if role == "shift":
            return free * self._shift_units[name]
        if role == "coherence":
            start: Tensor = getattr(self._neutral[name], role)
            return (start.logit(eps=0.03) + 2 * free).sigmoid()
        return free.exp()
