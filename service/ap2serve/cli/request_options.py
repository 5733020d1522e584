"""A request's options as flags."""

from collections.abc import Callable
from typing import TypeVar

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
            flag, text = f"--{name.replace('_', '-')}", str(field.description).replace("`", "")
            if field.annotation is bool:
                command = click.option(flag, is_flag=True, help=text)(command)
            elif name in LISTS:
                command = click.option(flag, metavar="VALUE", multiple=True, callback=joined, help=text)(
                    command
                )
            else:
                command = click.option(flag, metavar="VALUE", default=field.default or None, help=text)(
                    command
                )
    return command
