"""`--noise`: traces a source with the noise that was asked for."""

from typing import get_args

from ap2serve.errors import OptionError
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch import calls
from ap2zoo.frontends.pytorch.capture import capture
from ap2zoo.frontends.pytorch.trace import Traced, trace_with_ending
from ap2zoo.frontends.source import Source
from ap2zoo.ir.anatomy import noise_sources
from ap2zoo.passes.noise import INSERTED_RATE, NoiseChoice, with_head_dropout


def traced_with_noise(
    source: Source, input_shape: tuple[int, ...], noise: NoiseChoice, noise_from: str | None
) -> Traced:
    """A network that comes back with no noise gets its posterior when it is calibrated."""
    if noise not in get_args(NoiseChoice):
        raise OptionError(f"noise must be one of {', '.join(get_args(NoiseChoice))}, not {noise!r}.")
    if noise in ("auto", "dropout"):
        traced = source.traced(input_shape, noise_from)
        if noise == "dropout" and not noise_sources(traced.network):
            raise ModelError("The model has no dropout. Leave --noise out, and it gets a posterior instead.")
        return traced
    if noise_from is not None:
        raise OptionError(f"--noise {noise} puts noise on the last layer alone. Leave out --noise-from.")
    traced = source.imported or trace_with_ending(source.model, input_shape, quiet=True)
    if own := noise_sources(traced.network):
        raise ModelError(
            f"--noise {noise} cannot switch off {own[0].name}, which draws noise in evaluation mode too. "
            "Leave --noise out, or make that draw depend on self.training."
        )
    if noise == "posterior":
        return traced
    rate = None if source.imported else calls.head_dropout_rate(capture(source.model, input_shape))
    return traced._replace(network=with_head_dropout(traced.network, rate or INSERTED_RATE))
