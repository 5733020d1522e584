"""A request's options as flags."""

from collections.abc import Callable
from typing import TypeVar

import click

from ap2serve.inference.options import OPTIONS

_Command = TypeVar("_Command", bound=Callable[..., object])


def request_options(command: _Command) -> _Command:
    """Values stay text, for `parse_options`. `--model` is left out, since a command takes a path for it."""
    for name, field in reversed(OPTIONS.items()):
        if name != "model":
            flag, text = f"--{name.replace('_', '-')}", str(field.description).replace("`", "")
            if field.annotation is bool:
                command = click.option(flag, is_flag=True, help=text)(command)
            else:
                command = click.option(flag, metavar="VALUE", default=field.default or None, help=text)(
                    command
                )
    return command
