"""Why a captured model cannot be a network, and the way out."""

from collections.abc import Collection, Sequence

from torch import fx

from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch import calls
from ap2zoo.frontends.pytorch.capture import Capture
from ap2zoo.frontends.pytorch.conversion import Conversion, Unconverted

_MOST_LISTED = 20


class NoRuleError(ModelError):
    """Noise would have to pass through a layer that has no moment rule."""


def check_noise_from(needed: Sequence[fx.Node], layer: str) -> None:
    inside = (at for at, call in enumerate(needed) if f"{calls.module_path(call)}.".startswith(f"{layer}."))
    if (start := next(inside, None)) is None:
        raise ModelError(
            f"--noise-from: the logits do not depend on {layer}. Name a layer that the model runs."
        )
    if early := next(filter(calls.is_random, needed[:start]), None):
        raise ModelError(
            f"--noise-from {layer} cannot switch off {calls.module_path(early) or 'the model'}, which draws "
            "noise in evaluation mode too. Name an earlier layer, or make that draw depend on self.training."
        )
    if not any(map(calls.is_random, needed)):
        raise ModelError(f"--noise-from {layer} leaves no noise. Name a layer at or before the last dropout.")


def is_blocked(noisy: Collection[fx.Node], conversion: Conversion) -> bool:
    """Whether a noisy call has no rule, or reads what a stem cannot hand over."""
    read = (conversion.values[source] for call in noisy for source in call.all_input_nodes)
    return any(call in noisy for call in conversion.refusals) or any(isinstance(x, Unconverted) for x in read)


def refusal(
    needed: Sequence[fx.Node], noisy: Collection[fx.Node], conversion: Conversion, captured: Capture
) -> ModelError:
    refused = [call for call in conversion.refusals if call in noisy] or conversion.refusals
    lines = [
        *dict.fromkeys(f"  {calls.place(call, captured)}: {conversion.refusals[call]}" for call in refused)
    ]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
    opening = "These layers have no moment rule:"
    if layer := _earliest_start(needed, conversion):
        opening = f"--noise-from {layer} would work: it keeps only the noise from that layer on. {opening}"
    advice = (
        "Register rules with ap2zoo.rule, or keep dropout after these layers: "
        "whatever comes before the first dropout runs as it is. With --calibration-data and no --noise, "
        "a posterior over the last layer takes the place of the model's noise."
    )
    return NoRuleError("\n".join([opening, *lines, advice]))


def _earliest_start(needed: Sequence[fx.Node], conversion: Conversion) -> str | None:
    """The layer that keeps the most noise, of those from which all has a rule."""
    seen: set[str] = set()
    entered: list[str] = []  # for the first time since the last draw, outermost first
    for at, call in enumerate(needed):
        around = [path for path in calls.modules_of(call).values() if path]
        entered += [path for path in around if path not in seen]
        seen.update(around)
        if calls.is_random(call):
            if entered and not is_blocked(calls.noisy_calls(needed[at:]), conversion):
                return next((path for path in entered if path in around), entered[-1])
            entered = []
    return None
