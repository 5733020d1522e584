"""Gaussian noise that a model draws for itself, on its activations or on a layer's weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ap2zoo.frontends.pytorch.converters.table import convert
from ap2zoo.frontends.pytorch.values import Shape, Step, UnsupportedError, Value, Weight, scaled

DRAWS = ("randn", "randn_like", "normal")

Constant = Weight | float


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
        op, second = "mul", _constant(torch.as_tensor(_values(second)).double().reciprocal())
    noise, other = (first, second) if isinstance(first, Normal) else (second, first)
    if isinstance(noise, Normal) and not noise.relative:
        match op, other:
            case "mul", Weight() if noise.mean == 1:
                return replace(noise, mean=other, relative=True)
            case "mul", Weight() | int() | float():
                scaled_noise: Normal = _times(noise, other)
                return scaled_noise
            case "add", Weight() | int() | float():
                mean = other if noise.mean == 0 else _constant(_values(noise.mean) + _values(other))
                return replace(noise, mean=mean)
            case "add", Value() | Step() if other.shape == result:
                return _added(other, noise)
            case "mul", Value() if other.shape == result and not isinstance(noise.mean, Weight):
                return _node("gaussian_dropout", other, noise, level=float(noise.mean))
    raise UnsupportedError(
        "on Gaussian noise, which may only be scaled and shifted, and then be added to activations, "
        "multiply them, or be the weight or bias of a linear layer or a convolution"
    )


def _values(constant: Constant) -> Any:
    return constant.tensor if isinstance(constant, Weight) else constant


def _constant(values: Any) -> Constant:
    return Weight(None, values) if isinstance(values, torch.Tensor) and values.numel() > 1 else float(values)


def _times(term: Any, factor: Constant) -> Any:
    """A factor of 1 leaves a parameter itself, with its key."""
    if isinstance(term, Normal):
        std = term.std if term.relative else _times(term.std, factor)
        return replace(term, mean=term.mean if term.mean == 0 else _times(term.mean, factor), std=std)
    if 1 in (term, factor):
        return factor if term == 1 else term
    return _constant(_values(term) * _values(factor))


def _spread(noise: Normal) -> tuple[dict[str, Any], dict[str, Any]]:
    """`std` as an attribute if it is one number, and otherwise as a weight."""
    if isinstance(noise.std, Weight) and noise.std.tensor.numel() > 1:
        return {}, {"std": noise.std}
    return {"std": float(_values(noise.std))}, {}


def _node(op: str, x: Value | Step, noise: Normal, **more: float) -> Step:
    attributes, weights = _spread(noise)
    noise_shape = ((1,) * len(x.shape) + noise.sizes)[-len(x.shape) :]
    return Step(op, [x], {**attributes, **more, "noise_shape": list(noise_shape)}, weights, x.shape)


def _added(x: Value | Step, noise: Normal) -> Step:
    shifted = x
    if isinstance(noise.mean, Weight):
        shifted = Step("scale", [x], {}, {"offset": noise.mean}, x.shape)
    elif noise.mean:
        shifted = scaled(x, offset=noise.mean)
    return _node("gaussian_noise", shifted, noise)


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
        std = torch.as_tensor(_values(bias.std) * (_values(bias.mean) if bias.relative else 1)).reshape(along)
        sizes = (*bias.sizes, *along[1:])
        output = _node("gaussian_noise", output, Normal(0.0, _constant(std), sizes=sizes))
    return output


def _largest_while_sampling(sizes: Shape, layer: Step, result: Shape) -> int:
    """Unless the input is one vector, each sample holds weights of its own, and a convolution's patches."""
    outputs, weights = torch.Size(result).numel(), torch.Size(sizes).numel()
    patches = outputs // sizes[0] * (weights // sizes[0]) * layer.attributes.get("groups", 1)
    return outputs if len(result) == 1 else int(max(outputs, weights, patches))
