"""What `ap2 serve` was told. A field here is a setting's only declaration: its flag and variable follow from it."""

# ruff: noqa: RUF009  (`_flag` gives a field)

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from ap2serve.flags import DEVICE_HELP, DeviceName
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS
from ap2serve.inference.options import PROMISES


class _Unsplit(click.types.StringParamType):
    envvar_list_splitter = "\0"  # at spaces, as click would have it, `Bearer KEY` would be two keys


class _UnsplitPath(click.Path):
    envvar_list_splitter = "\0"  # a path may hold a colon


_TEXT, _PATH = _Unsplit(), _UnsplitPath(path_type=Path)
_COUNT = click.IntRange(min=1)
_AMOUNT = click.FloatRange(min=0, max=1e6, min_open=True)
_RATE = click.FloatRange(0, 1, min_open=True, max_open=True)
_SHARE = click.FloatRange(0, 1)
_LEVEL = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
_FORMAT = click.Choice(["auto", "json", "text"], case_sensitive=False)


def _flag(default: object, kind: Any, text: str, **more: Any) -> Any:
    """`more` is for `click.Option`."""
    return field(default=default, metadata={"type": kind, "help": text, **more})


@dataclass(frozen=True, repr=False)  # it holds keys, and the store's password
class Settings:
    models: tuple[Path, ...] = _flag(
        (),
        _PATH,
        "A bundle, a folder of them, or a built-in name. Repeat it for several. Default: fashion-mnist.",
        multiple=True,
    )
    default_model: str | None = _flag(None, str, "The model for requests that name none.")
    max_error: float | None = _flag(
        None, _RATE, "The max_error of requests that give none, where the model offers it."
    )
    max_miss: dict[str, float] | None = _flag(
        None,
        _TEXT,
        "The max_miss of requests that give none, such as defect:0.05, where the model offers it.",
        multiple=True,
    )
    reload_s: float = _flag(2.0, click.FloatRange(0, 1e6), "How often to scan --models; 0 never does.")
    keep_versions: int | None = _flag(None, _COUNT, "Load only each model's newest N versions. Default: all.")

    store: str | None = _flag(
        None, str, "Keep the images for review: in this SQLite file, or PostgreSQL URL."
    )
    audit_share: float = _flag(0.02, _SHARE, "The share of all images that a store draws for an audit.")
    store_max_mb: float = _flag(10_000.0, _AMOUNT, "Beyond it, a store drops its oldest unlabelled images.")
    store_max_days: float = _flag(30.0, _AMOUNT, "How long a store keeps an unlabelled image.")

    host: str = _flag("127.0.0.1", str, "The address to listen on; 0.0.0.0 for all.")
    port: int = _flag(8000, click.IntRange(0, 65535), "The port; 0 takes a free one.")
    api_key: tuple[str, ...] = _flag(
        (), _TEXT, "Require this key. Repeat it, or separate keys with commas.", multiple=True
    )
    api_key_file: Path | None = _flag(None, _PATH, "A file of keys, one a line.")  # they join `api_key`
    no_auth: bool = _flag(
        False, bool, "Serve your own models, or a store, to other machines with no key.", is_flag=True
    )
    built_in_only: bool = False  # other machines can connect with no key, and nobody asked for that
    cors_origin: tuple[str, ...] = _flag(
        (),
        str,
        "Let pages from this origin call the server; * for any. Repeat it, or use commas.",
        multiple=True,
    )
    root_path: str = _flag("", str, "The path under which a proxy offers the server, such as /vision.")

    device: str = _flag("auto", DeviceName(), DEVICE_HELP)
    threads: int | None = _flag(
        None, _COUNT, "Threads for a worker's passes. Default: its share of the CPUs."
    )
    workers: int = _flag(1, _COUNT, "Server processes.")
    gpu_memory_mb: float | None = _flag(
        None, click.FloatRange(min=1), "For all models and workers together. Default: 80% of the GPU."
    )

    max_batch: int | None = _flag(None, _COUNT, "Images or rows in one pass. Default: 32, or 128 on a GPU.")
    max_queue: int = _flag(256, _COUNT, "Requests that a worker holds; beyond it, 503.")
    max_body_mb: float = _flag(128.0, _AMOUNT, "The size of a request's body.")
    max_megapixels: float = _flag(DEFAULT_MAX_MEGAPIXELS, _AMOUNT, "The size of an image.")
    max_images: int = _flag(256, _COUNT, "Images or rows in a request.")
    max_samples: int = _flag(10_000, _COUNT, "Dropout samples of each image, over a request's methods.")
    timeout_s: float = _flag(60.0, _AMOUNT, "The deadline of a request, upload included.")
    drain_s: int = _flag(0, click.IntRange(min=0), "How long to go on accepting requests after SIGTERM.")

    log_level: str = _flag("info", _LEVEL, "info gives a line for each request.")
    log_format: str = _flag("auto", _FORMAT, "auto is text on a terminal and JSON elsewhere.")

    @cached_property
    def promises(self) -> dict[str, object]:
        """Those for requests that give none."""
        return {name: value for name in PROMISES if (value := getattr(self, name))}

    @property
    def stop_s(self) -> float:
        """The longest that stopping may take."""
        return self.drain_s + self.timeout_s + 5

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 1e6)
