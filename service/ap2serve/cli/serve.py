"""`ap2 serve`."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ap2serve.backend.device_option import DEVICE_HELP, DeviceName
from ap2serve.cli.request_options import joined
from ap2serve.errors import OptionError
from ap2serve.inference.options import PROMISES, parse_options
from ap2serve.serving.keys import read_keys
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


class _Unsplit(click.types.StringParamType):
    envvar_list_splitter = "\0"  # at spaces, as click would have it, `Bearer KEY` would be two keys


class _UnsplitPath(click.Path):
    envvar_list_splitter = "\0"  # a path may hold a colon


@click.command()
@click.option(
    "--models",
    type=_UnsplitPath(path_type=Path),
    multiple=True,
    envvar="AP2_MODELS",
    show_envvar=True,
    help="A bundle, a folder of them, or a built-in name. Repeat it for several. Default: fashion-mnist.",
)
@_option("--default-model", str, "The model for requests that name none.")
@_option(
    "--max-error",
    click.FloatRange(0, 1, min_open=True, max_open=True),
    "The max_error of requests that give none, where the model offers it.",
)
@click.option(
    "--max-miss",
    type=_Unsplit(),
    multiple=True,
    callback=joined,
    envvar="AP2_MAX_MISS",
    show_envvar=True,
    help="The max_miss of requests that give none, such as defect:0.05, where the model offers it.",
)
@_option(
    "--reload-s", click.FloatRange(min=0, max=1e6), "How often to scan --models for changes; 0 never does."
)
@_option("--keep-versions", _COUNT, "Load only the newest N versions of each model. Default: all.")
@_option("--store", str, "Keep the images that need a person: in this SQLite file, or at a PostgreSQL URL.")
@_option("--audit-share", click.FloatRange(0, 1), "The share of all images that a store draws for an audit.")
@_option("--store-max-mb", _AMOUNT, "Beyond this size, a store drops its oldest unlabelled images.")
@_option("--store-max-days", _AMOUNT, "How long a store keeps an unlabelled image.")
@_option("--host", str, "The address to listen on; 0.0.0.0 for all.")
@_option("--port", click.IntRange(0, 65535), "The port; 0 takes a free one.")
@click.option(
    "--api-key",
    type=_Unsplit(),
    multiple=True,
    envvar="AP2_API_KEY",
    show_envvar=True,
    help="Require this key. Repeat it, or separate keys with commas.",
)
@_option("--api-key-file", click.Path(path_type=Path), "A file of keys, one a line.")
@click.option(
    "--no-auth",
    is_flag=True,
    envvar="AP2_NO_AUTH",
    show_envvar=True,
    help="Serve your own models, or a store, to other machines with no key.",
)
@click.option(
    "--cors-origin",
    multiple=True,
    envvar="AP2_CORS_ORIGIN",
    show_envvar=True,
    help="Let pages from this origin call the server; * for any. Repeat it, or use commas.",
)
@_option("--root-path", str, "The path under which a proxy offers the server, such as /vision.")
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
def serve(
    api_key: tuple[str, ...], api_key_file: Path | None, cors_origin: tuple[str, ...], **settings: Any
) -> None:
    """Serve bundles, folders of bundles, or the built-in fashion-mnist model."""
    for variable in ("AP2_API_KEY", "AP2_API_KEY_FILE", "AP2_STORE"):
        if os.environ.get(variable) == "":  # click takes that for no variable at all
            raise OptionError(
                f"{variable} is set but empty, as when a secret is missing. Fill it or unset it."
            )
    promises = parse_options((name, settings[name]) for name in PROMISES)
    settings |= {name: getattr(promises, name) for name in PROMISES}
    if math.isnan(settings["audit_share"]):
        raise OptionError("--audit-share must be a share from 0 to 1, such as 0.02.")
    settings["api_keys"] = read_keys(api_key, api_key_file)
    if settings["api_keys"] and settings["no_auth"]:
        raise OptionError("--no-auth (AP2_NO_AUTH) is given together with an API key. Leave out one of them.")
    settings["cors_origins"] = tuple(map(_origin, re.findall(r"[^,\s]+", ",".join(cors_origin))))
    settings["root_path"] = _root_path(settings["root_path"])
    # With this set for some other program, prometheus_client would keep our metrics in files.
    for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
        os.environ.pop(name, None)
    from ap2serve.http.server import run_server  # slow to import, and not needed for --help

    run_server(Settings(**settings))


def _origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*?#]+", origin):
        raise OptionError(
            f"--cors-origin takes a scheme and a host, such as https://example.com, not {given}."
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _root_path(given: str) -> str:
    path = f"/{given.strip().strip('/')}".removesuffix("/")
    if not re.fullmatch(r"(/[\w.~-]+)*", path, re.ASCII):
        raise OptionError(
            f"--root-path takes a path of letters, digits and ._~-, such as /vision, not {given}."
        )
    return path
