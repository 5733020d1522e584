"""Writes a bundle as the next version of a model, atomically."""

import errno
import json
import os
import shutil
import uuid
from pathlib import Path

from ap2serve.errors import BundleError
from ap2serve.internal import MANIFEST, Bundle, versions_in


def check_writable(folder: Path) -> None:
    """Called before long work, so that a bad path does not waste it."""
    if (folder / MANIFEST).exists():
        raise BundleError(
            f"{folder} is one version of a bundle. Name the model's folder, which holds versions."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _staging(folder).rmdir()
    except OSError as error:
        raise BundleError(f"Bundles cannot be written to {folder}: {error.strerror}.") from error


def write_bundle(bundle: Bundle, folder: Path) -> Path:
    """Earlier versions are never touched, and a reader sees the new one whole or not at all."""
    check_writable(folder)
    staging = _staging(folder)
    try:
        for name in bundle.files:
            _write(staging / name, bundle.file(name))
        while True:
            version = max((int(path.name) for path in versions_in(folder)), default=0) + 1
            fields = bundle.manifest.model_dump(mode="json") | {"version": version}
            _write(staging / MANIFEST, _one_line_a_field(fields).encode())
            try:
                return staging.rename(folder / str(version))
            except OSError as error:  # another export took this number first
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
    except OSError as error:
        raise BundleError(f"The bundle cannot be written to {folder}: {error.strerror}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _staging(folder: Path) -> Path:
    staging = folder / f".writing-{uuid.uuid4().hex}"
    staging.mkdir()
    return staging


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _one_line_a_field(fields: dict[str, object]) -> str:
    """Full indentation would give each of thousands of conformal scores a line."""
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"
