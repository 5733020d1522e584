"""A model of any kind that is ready to become a bundle."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.bundle.graphs import Graph
from ap2serve.bundle.manifest import Manifest
from ap2zoo.ir.network import Network
from ap2zoo.lowering.graphs import Scope
from ap2zoo.lowering.stem import Stem

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Draft(ABC):
    """A simplified network, and all that its bundle holds besides."""

    checked_inputs: ClassVar[int]  # how many made-up inputs the stored checks hold

    network: Network
    provenance: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    files: Mapping[str, bytes] = field(
        default_factory=dict, kw_only=True
    )  # such as pictures for the web page

    @cached_property
    def stem(self) -> Stem:
        return Stem(self.network)

    @property
    @abstractmethod
    def graphs(self) -> list[Graph]: ...

    @property
    def input_precision(self) -> Tensor:
        """Takes a request's `input_variance` to the scale of the network's input."""
        return torch.ones(())

    @abstractmethod
    def outputs(self, graph: Graph, scope: Scope) -> dict[str, Tensor]:
        """Those of an ap1 or ap2 graph. On symbols this records the graph, and on tensors it gives its reference."""

    @abstractmethod
    def manifest(self, **shared: Any) -> Manifest:
        """`shared` are the fields that all manifests have."""

    @abstractmethod
    def made_up_inputs(self, count: int, seed: int) -> NDArray[Any]:
        """In a request's form. A bundle must not carry its owner's data unasked."""


def recalibrated(manifest: Manifest) -> dict[str, Any]:
    """The provenance of a version that is made from this one."""
    return {**manifest.provenance, "recalibrated_from": f"{manifest.name}/{manifest.version}"}
