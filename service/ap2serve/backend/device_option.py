"""`--device`, as every command takes it."""

from typing import Any

import click

from ap2serve.backend.devices import DEVICE_NAMES, parse_device
from ap2serve.errors import DeviceError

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
