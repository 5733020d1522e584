"""`ap2 serve`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ap2serve.cli.device_option import DEVICE_HELP, DeviceName
from ap2serve.errors import OptionError
from ap2serve.serving.settings import Settings

_COUNT = click.IntRange(min=1)
_AMOUNT = click.FloatRange(min=0, max=1e6, min_open=True)


def _option(flag: str, kind: Any, text: str) -> Callable[[Any], Any]:
    """A flag that also reads `AP2_<NAME>`, with its default from `Settings`."""
    name = flag.removeprefix("--").replace("-", "_")
    default = getattr(Settings, name, None)
    return click.option(
        flag, type=kind, default=default, envvar=f"AP2_{name.upper()}", show_envvar=True, help=text
    )


def _choice(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


@click.command()
@_option(
    "--models",
    click.Path(path_type=Path),
    "A bundle, a folder of them, or a zoo name. Default: fashion-mnist.",
)
@_option("--default-model", str, "The model for requests that name none.")
@_option(
    "--reload-s", click.FloatRange(min=0, max=1e6), "How often to scan --models for changes; 0 never does."
)
@_option("--host", str, "The address to listen on; 0.0.0.0 for all.")
@_option("--port", click.IntRange(0, 65535), "The port; 0 takes a free one.")
@click.option(
    "--api-key",
    multiple=True,
    envvar="AP2_API_KEY",
    show_envvar=True,
    help="Require this key. Repeat it, or separate keys with commas.",
)
@_option("--api-key-file", click.Path(path_type=Path), "A file of keys, one a line.")
@_option("--device", DeviceName(), DEVICE_HELP)
@_option("--threads", _COUNT, "Threads for each worker's passes. Default: its share of the CPU quota.")
@_option("--workers", _COUNT, "Server processes.")
@_option(
    "--gpu-memory-mb",
    click.FloatRange(min=1),
    "For all models and workers together. Default: 80% of the GPU.",
)
@_option("--max-batch", _COUNT, "Images or rows in one pass. Default: 32, or 128 on a GPU.")
@_option("--max-queue", _COUNT, "Requests that a worker holds; beyond it, 503.")
@_option("--max-body-mb", _AMOUNT, "The size of a request's body.")
@_option("--max-megapixels", _AMOUNT, "The size of an image.")
@_option("--max-images", _COUNT, "Images or rows in a request.")
@_option("--max-samples", _COUNT, "Dropout samples of each image, over a request's methods.")
@_option("--timeout-s", _AMOUNT, "The deadline of a request, upload included.")
@_option("--drain-s", click.IntRange(min=0), "How long to go on accepting requests after SIGTERM.")
@_option("--log-level", _choice("debug", "info", "warning", "error"), "info gives a line for each request.")
@_option("--log-format", _choice("auto", "json", "text"), "auto is text on a terminal and JSON elsewhere.")
def serve(api_key: tuple[str, ...], api_key_file: Path | None, **settings: Any) -> None:
    """Serve one bundle, a folder of bundles, or the built-in fashion-mnist model."""
    from ap2serve.http.server import run_server  # slow to import, and not needed for --help

    run_server(Settings(api_keys=_api_keys(api_key, api_key_file), **settings))


def _api_keys(given: tuple[str, ...], file: Path | None) -> tuple[str, ...]:
    """A source that turns out empty is an error: the server would otherwise be open by accident."""
    sources = {"--api-key": ",".join(given)} if given else {}
    if file is not None:
        try:
            sources[str(file)] = file.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise OptionError(f"The key file {file} cannot be read as UTF-8 text: {error}") from error
    keys: list[str] = []
    for source, text in sources.items():
        found = re.findall(r"[^,\s]+", re.sub(r"(?m)^\s*#.*", "", text))
        if not found:
            raise OptionError(
                f"{source} holds no key. Give one, or leave the option out to serve without keys."
            )
        if not all(key.isascii() and key.isprintable() for key in found):
            raise OptionError(
                f"{source} holds a key that is not printable ASCII, so no client could send it."
            )
        keys += found
    return tuple(keys)
