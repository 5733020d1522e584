"""Writes a bundle as the next version of a model, atomically."""

import errno
import json
from pathlib import Path

from ap2serve.errors import BundleError
from ap2serve.internal import MANIFEST, Bundle, staging, versions_in, write_durably


def check_writable(folder: Path) -> None:
    """Called before long work, so that a bad path does not waste it."""
    if (folder / MANIFEST).exists():
        raise BundleError(
            f"{folder} is one version of a bundle. Name the model's folder, which holds versions."
        )
    try:
        with staging(folder) as trial:
            write_durably(trial / MANIFEST, b"{}")
    except OSError as error:
        raise BundleError(f"Bundles cannot be written to {folder}: {error.strerror}.") from error


def write_bundle(bundle: Bundle, folder: Path) -> Path:
    """Earlier versions are never touched, and a reader sees the new one whole or not at all."""
    check_writable(folder)
    try:
        with staging(folder) as staged:
            for name in bundle.files:
                write_durably(staged / name, bundle.file(name))
            while True:
                version = max((int(path.name) for path in versions_in(folder)), default=0) + 1
                fields = bundle.manifest.model_dump(mode="json") | {"version": version}
                write_durably(staged / MANIFEST, _one_line_a_field(fields).encode())
                try:
                    return staged.rename(folder / str(version))
                except OSError as error:  # another export took this number first
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
    except OSError as error:
        raise BundleError(f"The bundle cannot be written to {folder}: {error.strerror}.") from error


def _one_line_a_field(fields: dict[str, object]) -> str:
    """Full indentation would give each of thousands of conformal scores a line."""
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"
