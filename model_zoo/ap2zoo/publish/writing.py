"""Writes a bundle as the next version of a model, atomically."""

import errno
import json
import shlex
from contextlib import suppress
from itertools import count
from pathlib import Path

from ap2serve.bundle.files import MANIFEST, Bundle, find_bundles, has_manifest, versions_in
from ap2serve.bundle.staging import staging, write_durably
from ap2serve.errors import BundleError
from ap2serve.tasks import open_bundle
from ap2zoo.publish.abilities import abilities

_LOSSES_SHOWN = 8


def check_writable(folder: Path) -> None:
    """Called before long work, so that a bad path does not waste it."""
    if (folder / MANIFEST).exists() or (folder.name.isdigit() and _is_model(folder.parent)):
        raise BundleError(
            f"{folder} is one version of a bundle. Name the model's folder, which holds versions."
        )
    if not _is_model(folder):
        # A version here would hide the models from a server, or pass for one of the numbered folders.
        others = versions_in(folder) or [path for path in find_bundles(folder) if has_manifest(path)]
        if others:
            raise BundleError(
                f"{folder} is no model's folder, since it holds {others[0].relative_to(folder)}. "
                f"Give this model a folder of its own, such as {folder / 'NAME'}."
            )
    try:
        with staging(folder) as trial:
            write_durably(trial / MANIFEST, b"{}")
    except OSError as error:
        raise BundleError(f"Bundles cannot be written to {folder}: {error.strerror}.") from error


def write_bundle(bundle: Bundle, folder: Path) -> Path:
    """Earlier versions are never touched, and a reader sees the new one whole or not at all.

    One that can do less than the newest gets no number, since a running server would move to it.
    """
    check_writable(folder)
    lost = _losses(bundle, folder)
    first = max((int(path.name) for path in versions_in(folder)), default=0) + 1
    try:
        with staging(folder) as staged:
            for name in bundle.files:
                write_durably(staged / name, bundle.file(name))
            for version in count(first):
                fields = bundle.manifest.model_dump(mode="json") | {"version": version}
                write_durably(staged / MANIFEST, _one_line_a_field(fields).encode())
                try:
                    path = staged.rename(folder / f"{'withheld-' if lost else ''}{version}")
                    break
                except OSError as error:  # another export took this number first
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
    except OSError as error:
        raise BundleError(f"The bundle cannot be written to {folder}: {error.strerror}.") from error
    if lost:
        shown = ", ".join(lost[:_LOSSES_SHOWN]) + (" and more" if lost[_LOSSES_SHOWN:] else "")
        raise BundleError(
            f"The new bundle lacks what the version before it offers: {shown}. So it lies in {path}, which a "
            "server passes over. More labelled items may bring a promise back. But the earlier promises are false "
            "if they rested on related photos, or if the traffic has changed. In that case, or if no client needs "
            f"the above, serve the new bundle: mv {shlex.join([str(path), str(folder / str(first))])}"
        )
    return path


def _is_model(folder: Path) -> bool:
    return any(map(has_manifest, versions_in(folder)))


def _losses(bundle: Bundle, folder: Path) -> list[str]:
    """Against the version that a server would answer with, which is the newest that opens."""
    kept = set(abilities(bundle.manifest))
    for path in reversed(versions_in(folder)):
        with suppress(BundleError):
            return [ability for ability in abilities(open_bundle(path).manifest) if ability not in kept]
    return []


def _one_line_a_field(fields: dict[str, object]) -> str:
    """Full indentation would give each of thousands of conformal scores a line."""
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"
