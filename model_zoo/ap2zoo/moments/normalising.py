"""Layer norm, of which group norm and instance norm are reshaped cases."""

import math

from torch import Tensor

from ap2zoo.moments.base import Moments


def layer_norm(x: Moments, weight: Tensor, bias: Tensor, *, eps: float) -> Moments:
    """Normalises over the last axes, as many as `weight` has.

    Noise widens the spread that divides the units. The variance goes through the Jacobian of y = (x − m)/s,
    which is (δᵢⱼ − (1 + yᵢyⱼ)/n) / s.
    """
    axes, count = list(range(-weight.ndim, 0)), math.prod(weight.shape)

    def average(values: Tensor) -> Tensor:
        return values.mean(axes, keepdim=True)

    variance = x.variance_or_zero()
    centred, noise = x.mean - average(x.mean), average(variance)
    precision = (average(centred.square()) + noise * (1 - 1 / count) + eps).reciprocal()
    y = centred * precision.sqrt()
    squares = y.square()
    through_others = noise + y * (average(variance * y) * 2) + squares * average(variance * squares)
    variance = variance + (through_others - variance * (squares + 1) * 2) / count
    return x.with_values(y * weight + bias, variance.clamp_min(0) * precision * weight.square())
