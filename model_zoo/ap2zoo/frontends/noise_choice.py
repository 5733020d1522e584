"""`--noise`: traces a source with the noise that was asked for."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

from ap2serve.errors import OptionError
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch import calls
from ap2zoo.frontends.pytorch.capture import capture
from ap2zoo.frontends.pytorch.refusals import NoRuleError
from ap2zoo.frontends.pytorch.trace import Traced
from ap2zoo.frontends.source import Source
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import Network
from ap2zoo.passes.noise import INSERTED_RATE, NoiseChoice, last_layer, with_head_dropout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NoiseOptions:
    kind: NoiseChoice
    first_layer: str | None
    input_noise: bool | None
    has_data: bool  # which a posterior needs


def traced_with_noise(source: Source, input_shape: tuple[int, ...], noise: NoiseOptions) -> Traced:
    """A network that comes back with no noise gets its posterior when it is calibrated."""
    if noise.kind not in get_args(NoiseChoice):
        raise OptionError(f"noise must be one of {', '.join(get_args(NoiseChoice))}, not {noise.kind!r}.")
    if noise.kind in ("auto", "dropout"):
        return _with_own_noise(source, input_shape, noise)
    if noise.first_layer is not None:
        raise OptionError(f"--noise {noise.kind} puts noise on the last layer alone. Leave out --noise-from.")
    traced = source.traced(input_shape, quiet=True)
    if own := anatomy.noise_sources(traced.network):
        raise ModelError(
            f"--noise {noise.kind} cannot switch off {own[0].name}, which draws noise in evaluation mode too. "
            "Leave --noise out, or make that draw depend on self.training."
        )
    if noise.kind == "posterior":
        return traced
    rate = None if source.imported else calls.head_dropout_rate(capture(source.model, input_shape))
    return traced._replace(network=with_head_dropout(traced.network, rate or INSERTED_RATE))


def _with_own_noise(source: Source, input_shape: tuple[int, ...], noise: NoiseOptions) -> Traced:
    try:
        traced = source.traced(input_shape, noise.first_layer)
    except NoRuleError:
        if noise.kind == "auto" and noise.has_data:
            with suppress(ModelError, OptionError):  # the first refusal says more
                traced = traced_with_noise(source, input_shape, replace(noise, kind="posterior"))
                log.info(
                    "The model's noise is off: layers after it have no rule. --noise dropout lists them."
                )
                return traced
        raise
    if noise.kind == "dropout" and not anatomy.noise_sources(traced.network):
        raise ModelError("The model has no dropout. Leave --noise out, and it gets a posterior instead.")
    return traced


def offers_input_noise(network: Network, noise: NoiseOptions) -> bool:
    if noise.input_noise and anatomy.has_opaque_stem(network):
        raise ModelError(
            "Input noise needs a moment rule for every layer, and some before the first dropout have none. "
            "Register them with ap2zoo.rule, or export without input noise."
        )
    suits = bool(anatomy.noise_sources(network)) and anatomy.suits_input_noise(network)
    return suits if noise.input_noise is None else noise.input_noise


def report_noise(network: Network, noise: NoiseOptions) -> None:
    if sites := anatomy.described_noise(network):
        lines = [f"  {name}: {description}" for name, description in sites.items()]
        log.info("%s", "\n".join([f"Dropout sites: {len(sites)}", *lines]))
    elif noise.has_data:
        log.info(
            "With no dropout, the variances will come from doubt about the weights of the last layer, %s.",
            last_layer(network).name,
        )
    elif noise.input_noise and noise.kind == "auto":
        log.warning(
            "The model has no dropout. ap2 and mc-N answer only requests that give an input_variance."
        )
    else:
        raise ModelError(
            "With no dropout, the model's variances come from a posterior, which needs calibration images. "
            "There are two ways forward:\n"
            "  Give a few hundred images that it was not trained on, as --calibration-data. They need no labels.\n"
            '  Put dropout before its last layer, with --noise head (noise="head"). That needs no data.'
        )
