"""`ap2zoo.rule`: moment rules for layers that have none built in."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor, nn

from ap2zoo.errors import ModelError, first_line
from ap2zoo.ir.converters import Shape, Step, UnsupportedError, Value
from ap2zoo.ops.programs import record

Formula = Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]
Target = type[nn.Module] | Callable[..., Any] | str
_Formula = TypeVar("_Formula", bound=Formula)

# By module class or by op name. None stands for an elementwise layer, which needs no formula.
USER_RULES: dict[type[nn.Module] | str, Formula | None] = {}


@overload
def rule(target: Target) -> Callable[[_Formula], _Formula]: ...
@overload
def rule(target: Target, *, elementwise: Literal[True]) -> None: ...
def rule(target: Target, *, elementwise: bool = False) -> Callable[[_Formula], _Formula] | None:
    """Gives a module class, or a torch function, its moment rule.

    `ap2zoo.rule(nn.Mish, elementwise=True)` integrates a layer that treats each unit alone. Any other needs a
    formula in torch, where `layer` is the module, or the function with its other arguments bound:

        @ap2zoo.rule(torch.exp)
        def exp(layer, mean, variance):
            result = layer(mean + variance / 2)
            return result, result.square() * variance.expm1()
    """
    key = _key(target)

    def register(formula: _Formula) -> _Formula:
        USER_RULES[key] = formula
        return formula

    if not elementwise:
        return register
    USER_RULES[key] = None
    return None


def _key(target: Target) -> type[nn.Module] | str:
    if isinstance(target, type) and issubclass(target, nn.Module):
        return target
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    name = name.partition(".")[0].removesuffix("_")
    if not name or not hasattr(torch.ops.aten, name):
        raise ModelError(
            f"ap2zoo.rule takes a module class, a torch function or an op's name, and not {target!r}. "
            "Put a function of your own in a module, and give that module's class."
        )
    return name


def ruled_class(module: nn.Module) -> type[nn.Module] | None:
    """A subclass has its parent's rule only while it keeps the parent's `forward`."""
    same = (kind for kind in type(module).__mro__ if getattr(kind, "forward", None) is type(module).forward)
    return next((kind for kind in same if kind in USER_RULES), None)


def user_step(key: type[nn.Module] | str, layer: Callable[[Tensor], Tensor], x: Value, result: Shape) -> Step:
    formula = USER_RULES[key]
    weights: dict[str, Tensor] = {}
    try:
        plain = record(lambda values: [layer(values.clone())], [x.shape], weights)
        if formula is None:
            _check_elementwise(layer, x.shape, result)
            moments = None
        else:
            _check_formula(formula, layer, x.shape, result)
            moments = record(lambda m, v: list(formula(layer, m.clone(), v.clone())), [x.shape] * 2, weights)
    except UnsupportedError:
        raise
    except Exception as error:  # the user's code runs here
        raise UnsupportedError(f"its rule fails: {first_line(error)}") from error
    return Step("program", [x], {"plain": plain, "moments": moments}, dict(weights))


def _examples(shape: Shape) -> Tensor:
    return torch.rand(3, *shape, generator=torch.Generator().manual_seed(0)) + 0.1


@torch.no_grad()
def _check_elementwise(layer: Callable[[Tensor], Tensor], shape: Shape, result: Shape) -> None:
    """Units that keep their input must keep their output when the others' inputs change."""
    first, second, choice = _examples(shape)[:, None]
    kept = choice > choice.median()
    mixed = torch.where(kept, first, second)
    if shape != result or not torch.allclose(layer(first.clone())[kept], layer(mixed)[kept], equal_nan=True):
        raise UnsupportedError("it was registered as elementwise, but mixes units; give it a formula")


@torch.no_grad()
def _check_formula(formula: Formula, layer: Callable[[Tensor], Tensor], shape: Shape, result: Shape) -> None:
    x = _examples(shape)
    moments = formula(layer, x.clone(), torch.full_like(x, 0.01))
    if not isinstance(moments, tuple) or [part.shape[1:] for part in moments] != [result] * 2:
        raise UnsupportedError(f"its rule must return a mean and a variance, each shaped (batch, *{result})")
