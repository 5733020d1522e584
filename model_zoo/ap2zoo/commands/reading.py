"""The options that say how data is read, and how its pictures become pixels."""

import functools
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ap2zoo.commands.common import Command
from ap2zoo.data.options import DataOptions

_OPTIONS = (
    click.option("--image-column", metavar="NAME", help="Of a label file: a heading, or a number from 1."),
    click.option(
        "--label-column", metavar="NAME", multiple=True, help="Likewise. Repeat it for columns of 0 and 1."
    ),
    click.option("--label-separator", metavar="TEXT", help="What stands between several labels in one cell."),
    click.option(
        "--image-folder",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Where a label file's images are.  [default: its own folder]",
    ),
    click.option(
        "--encoding",
        metavar="NAME",
        help="Of text files: cp1252, cp1251, cp932...  [default: UTF-8 or UTF-16]",
    ),
    click.option(
        "--group-column",
        metavar="NAME",
        help="The label file's column that names each image's item, such as a patient.  [default: group]",
    ),
    click.option("--group-pattern", metavar="REGEX", help="The same from the path, by the first capture."),
    click.option(
        "--store-model", metavar="NAME", help="Whose images to take, from a store with several models."
    ),
    click.option(
        "--folders",
        type=click.Choice(["classes", "batches"]),
        help="Whether folders name classes, or say nothing about their images.  [default: stop if in doubt]",
    ),
    click.option(
        "--spellings",
        type=click.Choice(["merge", "keep"]),
        help="Whether labels such as Co and CO are one class.  [default: stop if in doubt]",
    ),
    click.option(
        "--total-rows",
        type=click.Choice(["drop", "keep"]),
        help="For a table's row that may be a total of the others.  [default: stop if in doubt]",
    ),
)


def data_options(command: Command) -> Command:
    """The command gets them together, as `reading`."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        reading = DataOptions(**{field.name: options.pop(field.name) for field in fields(DataOptions)})
        command(reading=reading, **options)

    wrapped: Command = run
    for option in reversed(_OPTIONS):
        wrapped = option(wrapped)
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
