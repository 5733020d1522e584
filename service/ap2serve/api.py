"""Predictions in the caller's own process, with no server."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
from PIL import Image
from pydantic.fields import FieldInfo

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import DEFAULT_MODEL, AnyManifest, resolve
from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.errors import ImageError, counted_as
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS
from ap2serve.images.loading import ImageSource
from ap2serve.inference.files import read_batches
from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import NAMING_A_MODEL, OPTIONS, Options, parse_options
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats
from ap2serve.tables.cells import read_rows
from ap2serve.tables.regression import RegressionManifest
from ap2serve.tasks import open_bundle
from ap2serve.tasks.replies import Reply, reply_fields

_Function = TypeVar("_Function", bound=Callable[..., object])
_KEYWORDS = {name: field for name, field in OPTIONS.items() if name not in NAMING_A_MODEL}


def taking_options(options: Mapping[str, FieldInfo]) -> Callable[[_Function], _Function]:
    """`help` and notebooks show each option by name, in place of `**given`, and any other keyword is refused."""

    def decorate(function: _Function) -> _Function:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *own, _ = signature.parameters.values()
        named = [inspect.Parameter(name, keyword, default=field.default) for name, field in options.items()]

        @wraps(function)
        def checked(*arguments: object, **given: object) -> object:
            if unknown := sorted(given.keys() - options.keys() - signature.parameters.keys()):
                raise TypeError(
                    f"predict() has no option {unknown[0]}. Its options are {', '.join(options)}."
                )
            return function(*arguments, **given)

        vars(checked)["__signature__"] = signature.replace(parameters=[*own, *named])
        return cast(_Function, checked)

    return decorate


class _Loaded(Generic[AnyManifest]):
    """A pickle holds the version's path and the settings, so the other process loads the model for itself."""

    _reads: ClassVar[str]

    def __init__(self, model: str | Path, version: int | None, **settings: Any) -> None:
        self._path, self._settings = resolve(model, version).absolute(), settings
        self._model = Model(
            open_bundle(self._path, self._reads), choose_device(settings["device"], settings["threads"])
        )
        self._manifest: AnyManifest = self._model.manifest

    def __reduce__(self) -> tuple[Callable[[], Self], tuple[()]]:
        return partial(type(self), self._path, None, **self._settings), ()

    def _options(self, **given: object) -> Options:
        options = parse_options(given.items()).seeded()
        self._model.task.check_options(options)
        return options


class Predictor(_Loaded[ImageManifest]):
    """One model, ready to run. Make it with `Predictor.load`. Safe to share between threads."""

    _reads = "image"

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
        return cls(model, version, device=device, threads=threads, max_megapixels=max_megapixels)

    @property
    def classes(self) -> list[str]:
        return list(self._manifest.classes)

    @taking_options(_KEYWORDS)
    def predict(self, images: ImageSource | Iterable[ImageSource], **given: Any) -> Reply:
        """Scores paths, encoded bytes, PIL images or uint8 arrays, with the options of `POST /predict`.

        An unreadable image raises an `Ap2Error` whose `index` points to it.
        """
        options = self._options(**given)
        names: list[str] = []
        parts = []
        for batch in read_batches(
            several(images), self._manifest.preprocessing, self._settings["max_megapixels"]
        ):
            names += batch.names
            with counted_as(batch.indices):
                parts.append(self._model.answer(batch.pixels, options).reviewed(batch.review_reasons))
        if not parts:
            raise ImageError("There are no images. Pass at least one.", code="no_images")
        return Reply.model_validate(reply_fields(self._model, names, Answers.joined(parts), options))


def several(images: ImageSource | Iterable[ImageSource]) -> Iterable[ImageSource]:
    if isinstance(images, np.ndarray):
        return list(images) if images.ndim == 4 else [images]
    if isinstance(images, str | os.PathLike | bytes | bytearray | Image.Image):
        return [images]
    return images if isinstance(images, Iterable) else [images]


@dataclass(frozen=True, kw_only=True)
class RegressionReply:
    """The outputs of `/v2`, with None for those that it would leave out."""

    mean: Floats  # (rows, targets)
    variance: Floats | None = None  # (rows, targets)
    interval: Floats | None = None  # (rows, targets, 2)
    seed: int | None = None


class Regressor(_Loaded[RegressionManifest]):
    """One regression model, ready to run. Make it with `Regressor.load`. Safe to share between threads."""

    _reads = "row"

    @classmethod
    def load(
        cls,
        model: str | Path,
        *,
        version: int | None = None,
        device: str = "auto",
        threads: int | None = None,
    ) -> Self:
        """`model` is the path of a bundle, or of a folder of its versions."""
        return cls(model, version, device=device, threads=threads)

    @property
    def inputs(self) -> list[str]:
        return [column.name for column in self._manifest.inputs]

    @property
    def targets(self) -> list[str]:
        return [column.name for column in self._manifest.targets]

    def predict(
        self,
        rows: Any,
        *,
        method: str = Method.AP2,
        calibration: str = "full",
        seed: int | None = None,
        coverage: float | None = None,
    ) -> RegressionReply:
        """`rows` have their cells in the order of `inputs`, or by name, as in dicts or a data frame."""
        options = self._options(method=method, calibration=calibration, seed=seed, coverage=coverage)
        answers = self._model.answer(read_rows(rows, self._manifest.inputs).astype(np.float32), options)
        return RegressionReply(**answers.columns[options.method], seed=options.seed)
