"""From a module to a `Network`, or to a list of all that stands in the way."""

import logging
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from torch import fx, nn

from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch import calls
from ap2zoo.frontends.pytorch.batch_first import with_batch_first
from ap2zoo.frontends.pytorch.capture import Capture, capture
from ap2zoo.frontends.pytorch.conversion import Conversion
from ap2zoo.frontends.pytorch.refusals import check_noise_from, is_blocked, refusal
from ap2zoo.frontends.pytorch.stem import with_opaque_stem
from ap2zoo.ir.converters import Value, op_name
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.passes.attention import find_attention
from ap2zoo.passes.cancelling import without_cancelled_terms

log = logging.getLogger(__name__)

_SOFTMAX_ENDINGS = (["softmax"], ["log_softmax"], ["log", "softmax"], ["exp", "log_softmax"])
_AFTER_ONE_LOGIT = ("sigmoid", "squeeze", "flatten", "view", "reshape", "select")


class Traced(NamedTuple):
    """A final softmax is not in the network, since the bundle applies its own. A final sigmoid may be its last node."""

    network: Network
    ending: Literal["softmax", "sigmoid"] | None


def trace(model: nn.Module, input_shape: Sequence[int]) -> Network:
    """The model's graph with dropout on and batch norm on its running statistics. The model is not changed."""
    return trace_with_ending(model, input_shape).network


def trace_with_ending(
    model: nn.Module, input_shape: Sequence[int], noise_from: str | None = None, *, quiet: bool = False
) -> Traced:
    captured = with_batch_first(capture(model, input_shape, noise_from, quiet=quiet))
    network = find_attention(without_cancelled_terms(_converted(captured, input_shape)))
    if _before_softmax(captured.output) is not captured.output:
        return Traced(network, "softmax")
    ops = [network.output.op, *map(op_name, _back_to_column(captured.output))]
    return Traced(network, "sigmoid" if "sigmoid" in ops else None)


def _converted(captured: Capture, input_shape: Sequence[int]) -> Network:
    logits = _back_to_column(_before_softmax(captured.output))[-1]
    if len(calls.image_shape(logits, captured) or ()) != 1:
        found = tuple(logits.meta["val"].shape[1:])
        raise ModelError(
            f"The model must return logits shaped (batch, classes), and gives {found} for an image."
        )
    graph = captured.module.graph
    writes = calls.hidden_writes(graph, calls.ancestors([logits]))
    wanted = calls.ancestors([logits, *writes])
    needed = [call for call in graph.nodes if call in wanted]
    if captured.first_noisy:
        check_noise_from(needed, captured.first_noisy)
    conversion = Conversion(captured, needed, writes)
    # A model with no noise will get some on its last layer.
    noisy = calls.noisy_calls(needed) or calls.noisy_calls(needed, calls.last_layer(needed))
    if conversion.refusals and (logits not in noisy or is_blocked(noisy, conversion)):
        raise refusal(needed, noisy, conversion, captured)
    if not isinstance(conversion.values[logits], Value) or conversion.values[logits].name == INPUT:
        raise ModelError("The model's output does not depend on the image.")
    whole = Network(tuple(input_shape), tuple(conversion.nodes), conversion.weights)
    network = whole.ending_at(conversion.values[logits].name)
    if not conversion.refusals:
        return network
    stem = [call for call in needed if call not in noisy]
    outputs = _stem_outputs(network, stem, conversion)
    if not outputs:  # the refused calls only lent their shapes
        return network
    ops = sorted({op_name(call) for call in conversion.refusals})
    log.info("The layers before the first dropout run as they are; these have no rule: %s", ", ".join(ops))
    return with_opaque_stem(network, captured, stem, outputs)


def _before_softmax(output: fx.Node) -> fx.Node:
    """The bundle applies its own softmax, to the logits' whole distribution."""
    for ending in _SOFTMAX_ENDINGS:
        call = output
        for op in ending:
            if op_name(call) != op or calls.arguments(call).get("dim", 1) not in (1, -1):
                break
            call = call.all_input_nodes[0]
        else:
            return call
    return output


def _back_to_column(output: fx.Node) -> list[fx.Node]:
    """A single logit is often returned as (batch,). These are the calls from there back to its (batch, 1)."""
    chain = [output]
    while chain[-1].meta["val"].ndim == 1 and op_name(chain[-1]) in _AFTER_ONE_LOGIT:
        chain.append(chain[-1].all_input_nodes[0])
    return chain if chain[-1].meta["val"].shape[1:] == (1,) else [output]


def _stem_outputs(network: Network, stem: Iterable[fx.Node], conversion: Conversion) -> dict[str, fx.Node]:
    values = ((conversion.values[call], call) for call in stem)
    by_name = {value.name: call for value, call in values if isinstance(value, Value)}
    needed = {network.output.name}
    for node in reversed(network.nodes):
        if node.name in needed and node.name not in by_name:
            needed.update(node.inputs)
    return {name: call for name, call in by_name.items() if name in needed and name != INPUT}
