"""Runs `torch.export` on a copy of the model."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.parametrizations import _SpectralNorm

from ap2zoo.errors import ModelError, explained, first_line
from ap2zoo.frontends.pytorch.noise_from import QuietUntil, find_layer
from ap2zoo.frontends.pytorch.stand_ins import StandIns

EXAMPLE_BATCH = 2

# In training mode these update their own state.
_STATEFUL = (nn.modules.batchnorm._NormBase, _SpectralNorm)


class Capture(NamedTuple):
    model: nn.Module  # the copy
    module: fx.GraphModule
    input: fx.Node
    output: fx.Node
    stored: dict[fx.Node, tuple[str, Tensor]]  # the key and value of each parameter, buffer and constant
    first_noisy: str | None  # the path of the layer before which noise is off


def capture(
    model: nn.Module, input_shape: Sequence[int], noise_from: str | None = None, *, quiet: bool = False
) -> Capture:
    """With dropout on, from the layer `noise_from` if there is one, and batch norm on its running statistics.

    `quiet` leaves all noise off.
    """
    clone = private_copy(model)
    clone.train()
    for module in clone.modules():
        if isinstance(module, _STATEFUL):
            module.eval()
    first_noisy = None if noise_from is None else find_layer(clone, noise_from)
    hook = clone.register_forward_hook(lambda _, __, output: class_scores(output))
    example = torch.zeros(EXAMPLE_BATCH, *input_shape)
    any_batch: Any = (
        torch.export.ShapesCollection()
    )  # by tensor, so that the forward's signature does not matter
    any_batch[example] = {0: torch.export.Dim.DYNAMIC}
    try:
        with torch.no_grad(), QuietUntil(clone, first_noisy, quiet), StandIns(), warnings.catch_warnings():
            # Pruning and weight norm compute a weight in each pass, and the graph holds that computation.
            warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
            program = torch.export.export(clone, (example,), dynamic_shapes=any_batch)
    except ModelError:
        raise
    except Exception as error:  # the model's own code runs here, and may raise anything
        raise ModelError(_why_not(clone, example, error)) from error
    hook.remove()
    tensors = {**program.state_dict, **program.constants}
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    keys = {call: spec.target for call, spec in specs}
    stored = {call: (key, tensors[key].detach()) for call, key in keys.items() if key is not None}
    images = next(call for call, key in keys.items() if key is None)
    output = program.graph.output_node().all_input_nodes[-1]
    return Capture(clone, program.graph_module, images, output, stored, first_noisy)


def private_copy(model: nn.Module) -> nn.Module:
    """In float32 on the CPU, and out of any wrapper for compiling or for several GPUs."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ModelError(f"The model must be an ordinary nn.Module, and is a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return private_copy(model.module)
    if hasattr(model, "_orig_mod"):
        return private_copy(model.get_submodule("_orig_mod"))
    return deep_copy(model).cpu().float()


def deep_copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses tensors with a history, such as those that `weight_norm` and pruning leave on a module.
    kept = (
        value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)
    )
    with explained("The model cannot be copied"):
        return copy.deepcopy(
            model, {id(value): value.detach().clone() for value in kept if not value.is_leaf}
        )


def class_scores(output: Any) -> Tensor:
    """Of several outputs, the one called `logits`, or else the first."""
    if isinstance(output, Tensor | fx.Proxy):
        return cast(Tensor, output)
    if hasattr(output, "logits"):
        return class_scores(output.logits)
    if isinstance(output, Mapping) and output:
        return class_scores(output.get("logits", next(iter(output.values()))))
    if isinstance(output, list | tuple) and output:
        return class_scores(output[0])
    raise ModelError(f"The model must return a tensor of logits, and returns a {type(output).__name__}.")


def _why_not(model: nn.Module, example: Tensor, export_error: Exception) -> str:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model(example)
    except Exception as error:
        return f"The model cannot be traced on images shaped {tuple(example.shape[1:])}: {first_line(error)}"
    return (
        f"The model runs, but cannot be traced by torch.export: {first_line(export_error)}\n"
        "Its forward must take any batch size, and must not branch on a tensor's values or leave torch."
    )
