"""`ap2 serve`."""

import math
import os
import re
from dataclasses import fields
from typing import Any

import click

from ap2serve.errors import OptionError
from ap2serve.inference.options import PROMISES, parse_options
from ap2serve.serving.keys import read_keys
from ap2serve.serving.settings import Settings

_FLAGS: list[click.Parameter] = [
    click.Option(
        [f"--{field.name.replace('_', '-')}"],
        default=field.default,
        envvar=f"AP2_{field.name.upper()}",
        show_envvar=True,
        **field.metadata,
    )
    for field in fields(Settings)
    if field.metadata
]


@click.command(params=_FLAGS)
def serve(**settings: Any) -> None:
    """Serve bundles, folders of bundles, or the built-in fashion-mnist model."""
    for variable in ("AP2_API_KEY", "AP2_API_KEY_FILE", "AP2_STORE"):
        if os.environ.get(variable) == "":  # click takes that for no variable at all
            raise OptionError(
                f"{variable} is set but empty, as when a secret is missing. Fill it or unset it."
            )
    promises = parse_options(
        [("max_error", settings["max_error"]), ("max_miss", ",".join(settings["max_miss"] or ()))]
    )
    settings |= {name: getattr(promises, name) for name in PROMISES}
    if math.isnan(settings["audit_share"]):
        raise OptionError("--audit-share must be a share from 0 to 1, such as 0.02.")
    settings["api_key"] = read_keys(settings["api_key"], settings["api_key_file"])
    if settings["api_key"] and settings["no_auth"]:
        raise OptionError("--no-auth (AP2_NO_AUTH) is given together with an API key. Leave out one of them.")
    settings["cors_origin"] = tuple(map(_origin, re.findall(r"[^,\s]+", ",".join(settings["cors_origin"]))))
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
