"""What differs between kinds of model. Nothing outside a `Task` asks which kind it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Generic, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, JsonValue
from typing_extensions import TypeVar

from ap2serve.errors import ImageError, TaskError
from ap2serve.format.bundle import AnyManifest
from ap2serve.format.graphs import Graph
from ap2serve.inference.options import Options

Floats = NDArray[np.floating[Any]]
Columns = dict[str, NDArray[Any]]  # field -> a row for each input; a field that would be null is absent

AnyScores = TypeVar("AnyScores", default=Any)
_Kind = TypeVar("_Kind", bound="Task")

TASKS: dict[str, type["Task"]] = {}  # by the manifest's `task`


class Tally(Protocol):
    """Running sums over sampled outputs, which arrive as (inputs, samples, outputs) in float64."""

    def add(self, samples: Floats, /) -> None: ...

    def outputs(self) -> Columns: ...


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
    quality: dict[str, JsonValue] = Field(description="As measured when the bundle was made.")
    device: str
    provider: str
    kernels: str


class Task(ABC, Generic[AnyManifest, AnyScores]):
    """A subclass with a `name` is registered. Its methods stand in the order in which a request meets them."""

    manifest_type: ClassVar[Any]
    info_type: ClassVar[type[Info]]
    usage: ClassVar[str]  # follows the model's name, for whoever gave it another task's work
    outputs_are: ClassVar[str]  # a plural noun
    checked_on: ClassVar[str]  # the array of checks.npz that holds the inputs

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name:
            TASKS[name] = cls

    def __init__(self, manifest: AnyManifest) -> None:
        self.manifest = manifest

    def expect(self, kind: Callable[..., _Kind]) -> _Kind:
        """This task, if it is of that class."""
        if not isinstance(self, kind):  # type: ignore[arg-type]  # `type[_Kind]` would refuse an abstract class
            raise TaskError(f"{self.manifest.name} {self.usage.format(name=self.manifest.name)}")
        return self  # type: ignore[return-value]

    @property
    def noise(self) -> str:
        return self.manifest.noise

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def output_names(self) -> list[str]: ...

    @property
    @abstractmethod
    def usual_graphs(self) -> list[Graph]:
        """Those that load at once. The others load at their first use."""

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """The fields that `info_type` adds."""

    @abstractmethod
    def signature(self) -> Signature:
        """The tensors of `/v2`."""

    @abstractmethod
    def made_up_inputs(self, count: int) -> NDArray[Any]: ...

    def plain_options(self, method: str) -> Options:
        """The least that a request must say to get this method."""
        return Options.model_validate({"method": method})

    @abstractmethod
    def check_options(self, options: Options) -> None:
        """Refuses what the model cannot offer, before any time goes into the request."""

    @abstractmethod
    def network_input(self, inputs: NDArray[Any]) -> NDArray[np.float32]: ...

    @abstractmethod
    def graph(self, method: str, calibration: str, input_variance: float) -> Graph: ...

    def temperature(self, method: str, calibration: str) -> float:
        return 1.0

    @abstractmethod
    def tally(self) -> Tally: ...

    @abstractmethod
    def scores(self, outputs: Columns, method: str, calibration: str) -> AnyScores:
        """One method's numbers, from its graph's or its tally's outputs."""

    def complete(self, scores: dict[str, AnyScores], run: Callable[[str], AnyScores]) -> dict[str, AnyScores]:
        """Adds what the methods of one request share. `run` gives another method's scores, untimed."""
        return scores

    @abstractmethod
    def columns(self, scores: AnyScores, method: str, options: Options) -> Columns:
        """The fields of the reply."""

    def tensors(self, columns: Columns) -> dict[str, NDArray[Any] | list[str]]:
        """The columns as outputs of `/v2`."""
        return dict(columns)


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
