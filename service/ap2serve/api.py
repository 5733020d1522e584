"""Predictions in the caller's own process, with no server."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ap2serve.backend.devices import choose_device
from ap2serve.errors import Ap2Error, ImageError
from ap2serve.format.bundle import DEFAULT_MODEL, resolve
from ap2serve.images import DEFAULT_MAX_MEGAPIXELS, ImageSource, load_pixels
from ap2serve.inference.answers import Answers, answer, check_options, reply_fields
from ap2serve.inference.model import Model, load_model
from ap2serve.inference.options import parse_options
from ap2serve.replies import Reply
from ap2serve.text import encodable

BATCH_SIZE = 32


class Predictor:
    """One model, ready to run. Make it with `Predictor.load`. Safe to share between threads."""

    def __init__(self, model: Model, max_megapixels: float = DEFAULT_MAX_MEGAPIXELS) -> None:
        self._model = model
        self._max_megapixels = max_megapixels

    @classmethod
    def load(
        cls,
        model: str | Path = DEFAULT_MODEL,
        *,
        version: int | None = None,
        device: str = "auto",
        threads: int | None = None,
        max_megapixels: float = DEFAULT_MAX_MEGAPIXELS,
    ) -> Self:
        """`model` is a built-in model's name, or the path of a bundle or of a folder of its versions."""
        return cls(load_model(resolve(model, version), choose_device(device, threads)), max_megapixels)

    @property
    def classes(self) -> list[str]:
        return list(self._model.manifest.classes)

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        method: str = "ap2",
        compare: str | Sequence[str] = (),
        calibration: str = "full",
        seed: int | None = None,
        input_variance: float = 0.0,
        coverage: float | None = None,
        top_k: int | None = None,
    ) -> Reply:
        """Scores paths, encoded bytes, PIL images or uint8 arrays, with the options of `POST /predict`.

        An unreadable image raises an `Ap2Error` whose `index` points to it.
        """
        given = {
            "method": method,
            "compare": compare,
            "calibration": calibration,
            "seed": seed,
            "input_variance": input_variance,
            "coverage": coverage,
            "top_k": top_k,
        }
        options = parse_options(given.items()).seeded()
        check_options(self._model.manifest, options)
        loaded = (self._load(source, index) for index, source in enumerate(_several(images)))
        names: list[str] = []
        parts = []
        while batch := list(islice(loaded, BATCH_SIZE)):
            names += [name for name, _ in batch]
            inputs = self._model.manifest.preprocessing.normalise(np.stack([pixels for _, pixels in batch]))
            parts.append(answer(self._model, inputs, options))
        if not parts:
            raise ImageError("There are no images. Pass at least one.", code="no_images")
        return Reply.model_validate(reply_fields(self._model, names, Answers.joined(parts), options))

    def _load(self, source: ImageSource, index: int) -> tuple[str, NDArray[np.uint8]]:
        name = encodable(os.fspath(source)) if isinstance(source, str | os.PathLike) else f"image-{index}"
        preprocessing = self._model.manifest.preprocessing
        try:
            return name, load_pixels(source, preprocessing, name=name, max_megapixels=self._max_megapixels)
        except Ap2Error as error:
            error.index = index
            raise


def _several(images: ImageSource | Iterable[ImageSource]) -> Iterable[ImageSource]:
    if isinstance(images, np.ndarray):
        return list(images) if images.ndim == 4 else [images]
    if isinstance(images, str | os.PathLike | bytes | bytearray | Image.Image):
        return [images]
    return images if isinstance(images, Iterable) else [images]
