"""What differs between kinds of model. Other code asks what a task reads, takes and gives, never which it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, Generic, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, JsonValue
from typing_extensions import TypeVar

from ap2serve.bundle.files import AnyManifest
from ap2serve.bundle.graphs import AP1, AP2, MC, Graph, graph_for
from ap2serve.bundle.manifest import Precision
from ap2serve.errors import ImageError, OptionError, TaskError
from ap2serve.inference.options import NAMING_A_MODEL, OPTIONS, Options
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats

Columns = dict[str, NDArray[Any]]  # field -> a row for each input; a field that would be null is absent
RANKING = "ranking"  # a column that is no field: the classes, likeliest first, to put names in order

AnyScores = TypeVar("AnyScores", default=Any)

TASKS: dict[str, type["Task"]] = {}  # by the manifest's `task`


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class Signature(NamedTuple):
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class Info(BaseModel):
    """A model's entry in `/models`. A task's subclass adds its own fields."""

    name: str
    version: str = Field(description="The highest version, which the other fields describe.")
    versions: list[str]
    task: str
    noise: str = Field(
        description="Where the variances come from: the model's own `dropout`, a `posterior` over its last layer, "
        "dropout in its `head` alone, or only the `input` noise that a request gives."
    )
    precision: Precision = Field(description="Of the layers before the first noise.")
    quality: dict[str, JsonValue] = Field(description="As measured when the bundle was made.")
    device: str
    provider: str
    kernels: str


class Task(ABC, Generic[AnyManifest, AnyScores]):
    """A subclass with a `name` is registered. It says what it takes and gives, and how outputs become columns."""

    manifest_type: ClassVar[Any]
    info_type: ClassVar[type[Info]]
    reads: ClassVar[Literal["image", "row"]]
    usage: ClassVar[str]  # follows the model's name, for whoever gave it the other kind of input
    checked_on: ClassVar[str]  # the array of checks.npz that holds the inputs
    # The options that it heeds. Any other is refused, so that a new promise is never passed over in silence.
    takes: ClassVar[frozenset[str]] = frozenset({*NAMING_A_MODEL, "method", "compare", "calibration", "seed"})
    gives: ClassVar[tuple[str, ...]]  # the fields of its answers, without those that come only with an option
    input_shape: tuple[int, ...]
    output_names: list[str]

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name:
            TASKS[name] = cls

    def __init__(self, manifest: AnyManifest) -> None:
        self.manifest = manifest
        self.info: dict[str, Any] = {"noise": manifest.noise, "precision": manifest.precision}  # and more
        self.usual_graphs = [AP2, AP1, MC]  # these load at once, and the others at their first use

    @abstractmethod
    def signature(self) -> Signature:
        """The tensors of `/v2`."""

    @abstractmethod
    def made_up_inputs(self, count: int) -> NDArray[Any]: ...

    @abstractmethod
    def network_input(self, inputs: NDArray[Any]) -> NDArray[np.float32]: ...

    @abstractmethod
    def tally(self, samples: Iterable[Floats]) -> Columns:
        """What the ap2 graph would give, from blocks of sampled outputs: (inputs, samples, outputs) in float64."""

    @abstractmethod
    def scores(self, outputs: Columns, method: Method, calibration: str) -> AnyScores:
        """One method's numbers, from its graph's or its tally's outputs."""

    @abstractmethod
    def columns(self, scores: AnyScores, method: Method, options: Options) -> Columns:
        """The fields of the reply."""

    def check_reads(self, kind: str) -> None:
        if kind != self.reads:
            raise TaskError(f"{self.manifest.name} {self.usage.format(name=self.manifest.name)}")

    def check_options(self, options: Options) -> None:
        """Refuses what the model cannot offer, before any time goes into the request."""
        for name in sorted(options.model_fields_set - self.takes):
            if getattr(options, name) != OPTIONS[name].default:
                raise self.refusal(name)

    def refusal(self, option: str) -> OptionError:
        name, task = self.manifest.name, self.manifest.task
        return OptionError(f"{name} is a {task} model, which has no {option}. Leave it out.")

    def plain_options(self, method: str) -> Options:
        """The least that a request must say to get this method."""
        return Options.model_validate({"method": method})

    def graph(self, method: Method, calibration: str, input_variance: float) -> Graph:
        return graph_for(method)

    def temperature(self, method: Method, calibration: str) -> float:
        return 1.0

    def complete(
        self, scores: dict[Method, AnyScores], options: Options, run: Callable[[Method], AnyScores]
    ) -> dict[Method, AnyScores]:
        """Adds what the methods of one request share. `run` gives another method's scores, untimed."""
        return scores

    def tensors(self, columns: Columns) -> dict[str, NDArray[Any] | list[str]]:
        """The columns as outputs of `/v2`, which has no null."""
        return {
            field: [text or "" for text in values.tolist()] if values.dtype.kind in "OU" else values
            for field, values in columns.items()
            if field != RANKING
        }


def tensors_of(datatypes: dict[str, str], *shape: int) -> list[TensorMetadata]:
    return [TensorMetadata(name=name, datatype=kind, shape=[-1, *shape]) for name, kind in datatypes.items()]


def refuse_overflow(outputs: Collection[NDArray[Any]]) -> None:
    """Each is (inputs, outputs)."""
    if not all(np.isfinite(values).all() for values in outputs):
        index = int(np.all([np.isfinite(values).all(1) for values in outputs], axis=0).argmin())
        raise ImageError(
            "The model overflows on this input. Check its scale.", code="invalid_input", index=index
        )


def joined(parts: list[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    return {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
