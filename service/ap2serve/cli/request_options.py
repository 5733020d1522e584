"""A request's options as flags."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ap2serve.inference.options import LISTS, OPTIONS

_Command = TypeVar("_Command", bound=Callable[..., object])


def joined(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    """A flag that is repeated keeps all of its values."""
    return ",".join(filter(None, values)) or None


def request_options(command: _Command) -> _Command:
    """Values stay text, for `parse_options`. `--model` is left out, since a command takes a path for it."""
    for name, field in reversed(OPTIONS.items()):
        if name != "model":
            form: dict[str, Any] = {"metavar": "VALUE", "default": field.default or None}
            if field.annotation is bool:
                form = {"is_flag": True}
            elif name in LISTS:
                form = {"metavar": "VALUE", "multiple": True, "callback": joined}
            text = str(field.description).replace("`", "")
            command = click.option(f"--{name.replace('_', '-')}", help=text, **form)(command)
    return command
