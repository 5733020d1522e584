"""The options that say how data is read, and how its pictures become pixels."""

import functools
from dataclasses import fields
from typing import Any, get_args

import click

from ap2zoo.commands.common import Command
from ap2zoo.data.options import DataOptions


def data_options(command: Command) -> Command:
    """The command gets them together, as `reading`."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        reading = DataOptions(**{field.name: options.pop(field.name) for field in fields(DataOptions)})
        command(reading=reading, **options)

    wrapped: Command = run
    for field in reversed(fields(DataOptions)):
        choices = () if field.metadata["metavar"] else get_args(get_args(field.type)[0])
        flag, kind = "--" + field.name.replace("_", "-"), click.Choice(choices) if choices else str
        wrapped = click.option(flag, type=kind, multiple=field.default == (), **field.metadata)(wrapped)
    return wrapped


def pixel_options(command: Command) -> Command:
    white_level = click.option(
        "--white-level",
        type=click.IntRange(1, 2**32 - 1),
        metavar="N",
        help="The level that is white in deep images: 4095 for 12 bits.  [default: the highest possible]",
    )
    antialias = click.option(
        "--antialias/--no-antialias", default=True, help="Without it, resize as OpenCV and albumentations do."
    )
    return white_level(antialias(command))
