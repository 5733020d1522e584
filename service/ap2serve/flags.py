"""The flags that several commands take."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ap2serve.backend.devices import DEVICE_NAMES, parse_device
from ap2serve.bundle.files import DEFAULT_MODEL
from ap2serve.errors import DeviceError

_Command = TypeVar("_Command", bound=Callable[..., object])

DEVICE_HELP = "auto takes the CPU where CUDA does not start; cuda fails there. cuda:N picks a GPU."


class DeviceName(click.Choice[str]):
    def __init__(self) -> None:
        super().__init__(DEVICE_NAMES, case_sensitive=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            parse_device(value)
        except DeviceError as error:
            self.fail(str(error), param, ctx)
        return str(value)


device_option = click.option("--device", type=DeviceName(), default="auto", help=DEVICE_HELP)
model_option = click.option("--model", default=DEFAULT_MODEL, help="A bundle's folder, or a built-in name.")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**53 - 1), default=0, help="Makes it repeatable."
)


def format_option(*forms: str, **settings: Any) -> Callable[[_Command], _Command]:
    return click.option("--format", "form", type=click.Choice(forms, case_sensitive=False), **settings)
