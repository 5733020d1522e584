"""The stem, all that comes before a network's first noise: what it hands on, and a session that runs it."""

import hashlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.backend.devices import choose_device
from ap2serve.backend.ort import Feeds
from ap2serve.backend.sessions import Session
from ap2serve.bundle.graphs import STEM
from ap2serve.bundle.manifest import ROUNDING, Precision
from ap2serve.bundle.stem import is_worth_sharing
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_plain
from ap2zoo.ir.storage import WEIGHT_PREFIX
from ap2zoo.ir.symbols import Recorder

_REMEMBERED_BYTES = 1e9
_STORED_FROM_BYTES = 2048


def cpu_session(graph: onnx.ModelProto, rounding: float = 1.0) -> Session:
    return Session(graph, choose_device("cpu", torch.get_num_threads()), rounding=rounding)


def recording(network: Network, prefix: str = "") -> tuple[Recorder, Network]:
    """A new graph, and the network with its weights as symbols of that graph."""
    recorder = Recorder(prefix)
    weights = {key: recorder.store(WEIGHT_PREFIX + key, value) for key, value in network.weights.items()}
    return recorder, replace(network, weights=dict(weights))


def stem_values(network: Network, inputs: Tensor) -> dict[str, Tensor]:
    """All that the rest of a pass reads. Of a map that only novelty or the embedding reads, its channel means."""
    stem = {node.name for node in network.nodes} - anatomy.noisy_nodes(network)
    values = run_plain(network, {INPUT: inputs}, only=stem)
    handed = {name: values[name] for name in anatomy.stem_outputs(network)}
    for name in (*anatomy.watched_maps(network), *anatomy.feature_maps(network)[-1:], network.output.name):
        if name in values and name not in handed:
            x = values[name]
            handed[name] = (
                F.avg_pool2d(x, list(x.shape[2:])) if x.ndim == 4 else x.mean(1) if x.ndim == 3 else x
            )
    return handed


class Stem:
    """Its graph, which all graphs without input noise begin with. A large one runs each photo only once."""

    def __init__(
        self, network: Network, precision: Precision = "float32", graph: onnx.ModelProto | None = None
    ) -> None:
        """`graph` is the one in that precision, if it is not float32."""
        recorder, recorded = recording(network, "stem/")
        values = stem_values(recorded, recorder.input(INPUT, ["images", *network.input_shape]))
        self.shapes = {name: value.shape[1:] for name, value in values.items()}  # by the network's names
        self.input_names, self.output_names = [INPUT], [f"stem_{index}" for index in range(len(values))]
        outputs = dict(zip(self.output_names, values.values(), strict=True))
        self.precision, self.graph = precision, graph or recorder.finish(STEM, outputs)
        self.stored = recorder.stored  # its tensors that belong in the shared weights file
        if graph:
            large = (t for t in graph.graph.initializer if len(t.raw_data) >= _STORED_FROM_BYTES)
            self.stored = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in large}
        self._known: dict[bytes, list[NDArray[Any]]] = {}

    def run(self, feeds: Feeds) -> list[NDArray[Any]]:
        if not is_worth_sharing(self.graph) and self.precision != "float16":
            return self._session.run(feeds)
        keys = [hashlib.sha256(image.tobytes()).digest() for image in feeds[INPUT]]
        rows = [self._known.get(key, []) for key in keys]
        for at, key in enumerate(keys):
            if not rows[at]:
                rows[at] = [output.copy() for output in self._session.run({INPUT: feeds[INPUT][at : at + 1]})]
                if len(self._known) * sum(output.nbytes for output in rows[at]) < _REMEMBERED_BYTES:
                    self._known[key] = rows[at]
        return [np.concatenate(column) for column in zip(*rows, strict=True)]

    def feeds(self, inputs: NDArray[Any]) -> Feeds:
        """For a graph that starts from its outputs."""
        return dict(zip(self.output_names, self.run({INPUT: inputs}), strict=True))

    def values(self, feeds: Feeds) -> dict[str, Tensor]:
        """Those feeds, as `stem_values` would give them."""
        return {
            name: torch.from_numpy(feeds[label])
            for name, label in zip(self.shapes, self.output_names, strict=True)
        }

    @cached_property
    def _session(self) -> Session:
        return cpu_session(self.graph, ROUNDING[self.precision])
