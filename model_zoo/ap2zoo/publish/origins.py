"""What a bundle says of where it came from. It is made to be shipped, so it holds no paths and no images' names."""

import hashlib
import io
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ap2serve.bundle.files import Bundle
from ap2zoo.data.fingerprints import Fingerprints

TRAINED_ON = "trained-on.npy"
_PUBLIC_NAME = re.compile(r"(timm|hf)(/\w[\w.-]*){1,2}")


def with_trained_on(bundle: Bundle, trained_on: Fingerprints | None) -> Bundle:
    if trained_on is None:
        return bundle
    file = io.BytesIO()
    np.save(file, np.unique(trained_on, axis=0))  # sorted, since the files' order tells their classes
    checksums = {**bundle.manifest.checksums, TRAINED_ON: hashlib.sha256(file.getvalue()).hexdigest()}
    return replace(bundle.amended(checksums=checksums), files={**bundle.files, TRAINED_ON: file.getvalue()})


def read_trained_on(bundle: Bundle) -> Fingerprints | None:
    return np.load(io.BytesIO(bundle.file(TRAINED_ON))) if TRAINED_ON in bundle.files else None


def without_paths(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """A model that came from a hub keeps its name there. One that came from this machine is `local`."""
    cleaned: dict[str, Any] = {
        key: without_paths(v) if isinstance(v, Mapping) else v for key, v in provenance.items()
    }
    for key in cleaned.keys() & {"model", "arch"}:
        if re.search(r"[/\\]", cleaned[key]) and not _PUBLIC_NAME.fullmatch(cleaned[key]):
            cleaned[key] = "local"
    return cleaned
