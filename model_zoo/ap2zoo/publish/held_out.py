"""Records in a bundle which files calibrated it, so that its figures can be checked on the same images."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

from ap2serve.internal import Bundle
from ap2zoo.calibration.parts import Parts

HELD_OUT = "held-out.json"


def with_file_names(bundle: Bundle, parts: Parts) -> Bundle:
    """Paths start below the deepest folder that holds all the files, so they give away nothing above it."""
    if parts.fitting.files is None or parts.held_out.files is None:
        return bundle
    files = {
        "held_out": [Path(name).absolute() for name in parts.held_out.files],
        "fitting": [Path(name).absolute() for name in parts.fitting.files],
    }
    root = os.path.commonpath([path.parent for paths in files.values() for path in paths])
    names = {
        part: sorted(path.relative_to(root).as_posix() for path in paths) for part, paths in files.items()
    }
    content = json.dumps(names, indent=1).encode()
    checksums = {**bundle.manifest.checksums, HELD_OUT: hashlib.sha256(content).hexdigest()}
    manifest = bundle.manifest.model_copy(update={"checksums": checksums})
    return replace(bundle, manifest=manifest, files={**bundle.files, HELD_OUT: content})
