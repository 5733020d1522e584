"""What differs between kinds of model on their way to a bundle. Nothing outside a `Task` asks which it has."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.bundle.files import Bundle
from ap2serve.bundle.graphs import Graph
from ap2serve.bundle.manifest import Manifest
from ap2serve.inference.runtime import Runtime
from ap2zoo.data.options import DataOptions
from ap2zoo.evaluation.comparison import Request
from ap2zoo.ir.network import Network
from ap2zoo.lowering.graphs import Scope

Arrays = dict[str, NDArray[Any]]

TASKS: dict[str, type["Task"]] = {}  # by the manifest's `task`


@dataclass(frozen=True)
class Settings:
    exact: bool = False
    effort: float = 1.0
    seed: int = 0
    keep_match: bool = False  # of the version that is recalibrated


@dataclass(frozen=True)
class Task(ABC):
    """A simplified network, and all that its bundle holds besides. A subclass with a `name` is registered."""

    name: ClassVar[str]  # that of its twin in ap2serve
    checked_inputs: ClassVar[int]  # how many made-up inputs the stored checks hold
    only_options: ClassVar[Mapping[str, Collection[str]]] = {}  # by command, where it takes only some

    network: Network
    provenance: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    samples: Mapping[str, bytes] = field(default_factory=dict, kw_only=True)  # files for the web page

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name:
            cls.name, TASKS[name] = name, cls

    @property
    @abstractmethod
    def graphs(self) -> list[Graph]: ...

    @property
    def input_precision(self) -> Tensor:
        """Takes a request's `input_variance` to the scale of the network's input."""
        return torch.ones(())

    @abstractmethod
    def outputs(self, graph: Graph, network: Network, inputs: Tensor, scope: Scope) -> dict[str, Tensor]:
        """Those of an ap1 or ap2 graph. On symbols this records the graph, and on tensors it gives its reference."""

    def as_checked(self, graph: Graph, outputs: Arrays) -> Arrays:
        """The form in which a graph's outputs are compared and stored."""
        return outputs

    @abstractmethod
    def manifest(self, **shared: Any) -> Manifest:
        """`shared` are the fields that all manifests have."""

    @abstractmethod
    def made_up_inputs(self, count: int, seed: int) -> NDArray[Any]:
        """In a request's form. A bundle must not carry its owner's data unasked."""

    @classmethod
    @abstractmethod
    def recalibrate(
        cls, bundle: Bundle, data: str, reading: DataOptions, out: Path, settings: Settings
    ) -> Path:
        """`ap2 calibrate`. Writes the next version in `out`, and returns its folder."""

    @classmethod
    @abstractmethod
    def evaluate(cls, runtime: Runtime, data: str, reading: DataOptions, request: Request) -> str:
        """`ap2 evaluate`."""


def recalibrated(manifest: Manifest) -> dict[str, Any]:
    """The provenance of a version that is made from this one."""
    return {**manifest.provenance, "recalibrated_from": f"{manifest.name}/{manifest.version}"}
