"""Gaussian noise that a model draws for itself, on its activations or on a layer's weights."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.converters import Shape, Step, UnsupportedError, Value, Weight, convert, scaled
from ap2zoo.ir.network import Node
from ap2zoo.ir.op import OPS, Layer, Noise, RandomSource
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.moments.noise import gaussian_dropout, gaussian_noise, weight_noise
from ap2zoo.ops.arithmetic import Constant, as_constant, times, values_of, with_constant

_VARIANCE_FLOOR = 1e-24
DRAWS = ("randn", "randn_like", "normal")


@dataclass(frozen=True)
class Normal:
    """mean + std·ε; if `relative`, mean·(1 + std·ε), so that the noise follows a weight as it is trained."""

    mean: Constant = 0.0
    std: Constant = 1.0
    relative: bool = False
    sizes: tuple[int, ...] = ()  # of all of ε's axes, with 1 for the batch's


def draw(arguments: dict[str, Any], result: Shape) -> Normal | Step:
    mean, std = arguments.get("mean", 0.0), arguments.get("std", 1.0)
    if isinstance(std, Value):
        raise UnsupportedError("its std depends on the image; write mean + std * randn_like(std)")
    if isinstance(mean, Value) and mean.shape == result:
        return _added(mean, Normal(0.0, std, sizes=result))
    if isinstance(mean, Value):
        raise UnsupportedError("with broadcasting")
    return Normal(mean, std)


def follow(op: str, arguments: dict[str, Any], result: Shape) -> Normal | Step | Value:
    """An op on a draw. It must be on the way to the activations, or to a layer as its weights."""
    first, second = arguments.get("input"), arguments.get("other")
    if op in ("linear", "conv2d") and isinstance(first, Value):
        return _noisy_layer(op, arguments, result)
    if op in ("sub", "rsub", "add"):
        sign = arguments["alpha"] * (1 if op == "add" else -1)
        op, first, second = ("add", second, first) if op == "rsub" else ("add", first, second)
        second = scaled(second, sign) if isinstance(second, Value) else _times(second, sign)
    elif op == "div" and isinstance(second, Weight | int | float) and not arguments.get("rounding_mode"):
        op, second = "mul", as_constant(torch.as_tensor(values_of(second)).double().reciprocal())
    noise, other = (first, second) if isinstance(first, Normal) else (second, first)
    if isinstance(noise, Normal) and not noise.relative:
        match op, other:
            case "mul", Weight() if noise.mean == 1:
                return replace(noise, mean=other, relative=True)
            case "mul", Weight() | int() | float():
                scaled_noise: Normal = _times(noise, other)
                return scaled_noise
            case "add", Weight() | int() | float():
                mean = other if noise.mean == 0 else as_constant(values_of(noise.mean) + values_of(other))
                return replace(noise, mean=mean)
            case "add", Value() | Step() if other.shape == result:
                return _added(other, noise)
            case "mul", Value() if other.shape == result and not isinstance(noise.mean, Weight):
                return _node("gaussian_dropout", other, noise, level=float(noise.mean))
    raise UnsupportedError(
        "on Gaussian noise, which may only be scaled and shifted, and then be added to activations, "
        "multiply them, or be the weight or bias of a linear layer or a convolution"
    )


def _times(term: Any, factor: Constant) -> Any:
    if not isinstance(term, Normal):
        return times(term, factor)
    std = term.std if term.relative else times(term.std, factor)
    return replace(term, mean=term.mean if term.mean == 0 else times(term.mean, factor), std=std)


def _spread(noise: Normal) -> tuple[dict[str, Any], dict[str, Any]]:
    """`std` as an attribute if it is one number, and otherwise as a weight."""
    if isinstance(noise.std, Weight) and noise.std.tensor.numel() > 1:
        return {}, {"std": noise.std}
    return {"std": float(values_of(noise.std))}, {}


def _node(op: str, x: Value | Step, noise: Normal, **more: float) -> Step:
    attributes, weights = _spread(noise)
    noise_shape = ((1,) * len(x.shape) + noise.sizes)[-len(x.shape) :]
    return Step(op, [x], {**attributes, **more, "noise_shape": list(noise_shape)}, weights, x.shape)


def _added(x: Value | Step, noise: Normal) -> Step:
    return _node("gaussian_noise", with_constant(x, "offset", noise.mean, x.shape), noise)


def _noisy_layer(op: str, arguments: dict[str, Any], result: Shape) -> Step:
    """The layer with its mean weights, and then what the noise adds to its output."""
    noises = {role: value for role, value in arguments.items() if isinstance(value, Normal)}
    for role, noise in noises.items():
        if not isinstance(noise.mean, Weight) or noise.mean.tensor.shape != noise.sizes:
            raise UnsupportedError(f"its {role} must be a tensor, with a draw for each of its values")
    layer = convert(op, arguments | {role: noise.mean for role, noise in noises.items()}, result)
    assert isinstance(layer, Step)
    output = replace(layer, shape=result)
    if weight := noises.get("weight"):
        attributes, weights = _spread(weight)
        attributes |= {"relative": weight.relative, "geometry": layer.attributes}
        attributes["largest_activation"] = _largest_while_sampling(weight.sizes, layer, result)
        weights["weight"] = weight.mean
        output = Step("weight_noise", [output, *layer.inputs], attributes, weights, result)
    if bias := noises.get("bias"):
        along = (-1, 1, 1) if op == "conv2d" else (-1,)
        std = torch.as_tensor(values_of(bias.std) * (values_of(bias.mean) if bias.relative else 1)).reshape(
            along
        )
        sizes = (*bias.sizes, *along[1:])
        output = _node("gaussian_noise", output, Normal(0.0, as_constant(std), sizes=sizes))
    return output


def _largest_while_sampling(sizes: Shape, layer: Step, result: Shape) -> int:
    """Unless the input is one vector, each sample holds weights of its own, and a convolution's patches."""
    outputs, weights = torch.Size(result).numel(), torch.Size(sizes).numel()
    patches = outputs // sizes[0] * (weights // sizes[0]) * layer.attributes.get("groups", 1)
    return outputs if len(result) == 1 else int(max(outputs, weights, patches))


def shared_by_pixels(layer: Layer, attribute: str) -> bool:
    return tuple(layer.attributes[attribute][1:]) != layer.shape[1:]


def _std(layer: Layer) -> Tensor | float:
    """A tensor among the weights, or a number among the attributes."""
    return layer.weights["std"] if "std" in layer.weights else float(layer.attributes["std"])


def _drawn(layer: Layer, sampler: RandomSource, x: Tensor) -> Tensor:
    return sampler.normal(x, layer.site, layer.attributes["noise_shape"]) * _std(layer)


def _described(kind: str, node: Node) -> str:
    if "std" not in node.attributes:
        return kind
    return f"{kind} with std {abs(node.attributes['std']):.3g}" + " of each weight" * bool(
        node.attributes.get("relative")
    )


_gaussian = partial(Noise, steps=False, trainable=True)

# `noise_shape` broadcasts as dropout's `mask_shape` does.
OPS["gaussian_dropout"] = _gaussian(
    plain=lambda layer, x: x * layer.attributes["level"],
    moments=lambda layer, x: gaussian_dropout(
        x, _std(layer), layer.attributes["level"], shared_by_pixels=shared_by_pixels(layer, "noise_shape")
    ),
    sample=lambda layer, sampler, x: x * (_drawn(layer, sampler, x) + layer.attributes["level"]),
    describe=partial(_described, "Gaussian dropout"),
)

OPS["gaussian_noise"] = _gaussian(
    plain=lambda layer, x: x,
    moments=lambda layer, x: gaussian_noise(
        x, _std(layer), shared_by_pixels=shared_by_pixels(layer, "noise_shape")
    ),
    sample=lambda layer, sampler, x: x + _drawn(layer, sampler, x),
    describe=partial(_described, "added Gaussian noise"),
)


def _weight_std(layer: Layer) -> Tensor:
    weight = layer.weights["weight"]
    return weight * _std(layer) if layer.attributes["relative"] else torch.zeros_like(weight) + _std(layer)


def _weight_noise_moments(layer: Layer, output: Moments, x: Moments) -> Moments:
    variance = layer.correction.of_variance_weight(_weight_std(layer).square())
    return weight_noise(output, x, variance, **layer.attributes["geometry"])


def _weight_noise_sample(layer: Layer, sampler: RandomSource, output: Tensor, x: Tensor) -> Tensor:
    """Each row of the batch gets weights of its own, which all its pixels or tokens share."""
    std = _weight_std(layer)
    if x.ndim == 2:  # each weight is used once, so one draw for each output has the same distribution
        spread = (F.linear(x.square(), std.square()) + _VARIANCE_FLOOR).sqrt()
        return output + sampler.normal(output, layer.site) * spread
    deviations = sampler.normal(x, layer.site, std.shape) * std
    if std.ndim == 2:
        tokens = x.reshape(-1, math.prod(x.shape[1:-1]), x.shape[-1])
        return output + (tokens @ deviations.permute(0, 2, 1)).reshape(-1, *layer.shape)
    geometry, (outputs, inputs, *kernel) = layer.attributes["geometry"], std.shape
    groups, taps, channels = geometry["groups"], math.prod(kernel), x.shape[1]
    # A convolution that only copies gives each pixel's patch, which a matrix product then weighs.
    copying = torch.eye(taps, dtype=x.dtype, device=x.device).repeat(channels, 1).reshape(-1, 1, *kernel)
    patches = F.conv2d(x, copying, None, **{**geometry, "groups": channels})
    patches = patches.reshape(-1, groups, inputs * taps, math.prod(layer.shape[1:]))
    added = deviations.reshape(-1, groups, outputs // groups, inputs * taps) @ patches
    return output + added.reshape(-1, *layer.shape)


# Reads the output of a linear layer or a convolution at its mean weights, and that layer's input.
OPS["weight_noise"] = _gaussian(
    plain=lambda layer, output, x: output,
    moments=_weight_noise_moments,
    sample=_weight_noise_sample,
    describe=partial(_described, "Gaussian weight noise"),
    neutral_correction=lambda layer, output, x: Correction(
        scale_out=torch.ones(len(layer.weights["weight"]))
    ),
)
