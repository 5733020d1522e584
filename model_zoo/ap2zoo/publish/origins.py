"""What a bundle says of where it came from. It is made to be shipped, so it holds no paths and no images' names."""

import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.files import Bundle
from ap2serve.promises.scores import Floats
from ap2zoo.data.fingerprints import PICTURE_BYTES, Fingerprints
from ap2zoo.data.images import Pixels
from ap2zoo.data.items import training_record

TRAINED_ON, OUT_OF_FOLD = "trained-on.npy", "out-of-fold.npy"
_PUBLIC_NAME = re.compile(r"(timm|hf)(/\w[\w.-]*){1,2}")


def training_files(training: Pixels, out_of_fold: Floats | None) -> dict[str, bytes]:
    """`out_of_fold` has probabilities for each photo."""
    # Sorted, since the files' order tells their classes.
    trained_on, rows = np.unique(training_record(training), axis=0, return_index=True)
    answers = {} if out_of_fold is None else {OUT_OF_FOLD: _saved(out_of_fold[rows])}
    return {TRAINED_ON: _saved(trained_on), **answers}


def _saved(array: NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def read_trained_on(bundle: Bundle) -> Fingerprints | None:
    return np.load(io.BytesIO(bundle.file(TRAINED_ON))) if TRAINED_ON in bundle.files else None


def read_out_of_fold(bundle: Bundle) -> tuple[Fingerprints, Floats] | None:
    """Each training photo, and the probabilities that ap2 gave it with a head that had not seen its item."""
    if OUT_OF_FOLD not in bundle.files:
        return None
    trained_on, answers = (np.load(io.BytesIO(bundle.file(name))) for name in (TRAINED_ON, OUT_OF_FOLD))
    return trained_on[:, :PICTURE_BYTES], answers


def without_paths(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """A model that came from a hub keeps its name there. One that came from this machine is `local`."""
    cleaned: dict[str, Any] = {
        key: without_paths(v) if isinstance(v, Mapping) else v for key, v in provenance.items()
    }
    for key in cleaned.keys() & {"model", "arch"}:
        if re.search(r"[/\\]", cleaned[key]) and not _PUBLIC_NAME.fullmatch(cleaned[key]):
            cleaned[key] = "local"
    return cleaned
