"""Runs a bundle's graphs on a device."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, ValueInfoProto

from ap2serve.backend.branches import Branch, as_branches, is_worth_joining
from ap2serve.backend.devices import Device
from ap2serve.backend.memory import release_freed_memory
from ap2serve.backend.sessions import Runnable, Session
from ap2serve.bundle.files import AnyManifest, Bundle
from ap2serve.bundle.graphs import CHECK_INPUT_VARIANCE, CHECK_SAMPLES, CHECK_SEED, GRAPHS, MC, STEM, Graph
from ap2serve.bundle.manifest import ROUNDING
from ap2serve.bundle.stem import is_worth_sharing, starting_from
from ap2serve.errors import Ap2Error, BundleError, DeviceError
from ap2serve.inference.sampling import Sampler, Settings, chunk_rows
from ap2serve.inference.task import TASKS, AnyScores, Columns, Task, joined
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats

CHECK_TOLERANCE = 2e-3

# Values in one pass's largest tensor. Larger batches are split: on a CPU they only fall out of cache.
_PASS_VALUES = {"cpu": 1 << 20, "cuda": 1 << 27}
_SHORTEST_HALVED_PASS = 16  # images; fewer would read the weights too often


class Batch:
    """The network's input, and the stem's outputs once a method has needed them."""

    def __init__(self, tensor: Floats) -> None:
        self.tensor = tensor
        self.values: Columns = {"input": tensor}
        self.stem_s: float | None = None


class Runtime(Generic[AnyManifest, AnyScores]):
    """Thread-safe. A graph is used only after it has reproduced the bundle's stored outputs on this device."""

    def __init__(
        self, bundle: Bundle[AnyManifest], device: Device, *, native: bool = True, lazy: bool = False
    ) -> None:
        """`lazy` is for a job of one method: of the usual graphs, only the first loads before it is used."""
        self.manifest = bundle.manifest
        self.task: Task[AnyManifest, AnyScores] = TASKS[self.manifest.task](self.manifest)
        if self.manifest.precision == "int8" and device.name != "cpu":
            raise DeviceError(
                f"{bundle.path} is in int8, which only a CPU runs. Use --device cpu, or for a GPU make a "
                "version with `ap2 calibrate --precision float16`."
            )
        self.device, self._rounding = device, ROUNDING[self.manifest.precision]
        self.bundle, self._native = bundle, native
        self._loaded: dict[Graph, Session | Branch] = {}
        self._loading = threading.Lock()
        self.pass_size = max(_PASS_VALUES[device.name] // self.manifest.largest_activation, 1)
        if device.name == "cpu" and device.threads == 1:  # one core's share of the cache
            self.pass_size = max(self.pass_size // 2, min(self.pass_size, _SHORTEST_HALVED_PASS))
        if self.manifest.precision == "float16" and device.name == "cpu":
            # As in calibration. Another batch size sums in another order, and the rounding magnifies that.
            self.pass_size = 1
        self.stem: Runnable | None = None  # calibration puts one here that remembers each photo
        self._shared: Sequence[ValueInfoProto] = ()  # the stem's outputs, if the other graphs start from them
        self._branches: dict[str, Branch] = {}
        if MC in self.task.usual_graphs:
            with self._blaming(STEM):
                stem = bundle.outline(STEM)
                self.stem = self._session(stem)
            self._shared = stem.graph.output if is_worth_sharing(stem) else ()
            names = [graph.name for graph in GRAPHS if not graph.input_noise and bundle.has(graph.name)]
            self._branches = self._open_branches(names)
        usual = [self.load(graph) for graph in self.task.usual_graphs[: 1 if lazy else None]]
        self.kernels: str = usual[0].kernels

    def run(
        self,
        inputs: NDArray[Any] | Batch,
        method: str,
        *,
        calibration: str = "full",
        input_variance: float = 0.0,
        seed: int = 0,
        cancelled: Callable[[], bool] | None = None,
    ) -> AnyScores:
        """Scores the task's inputs by `ap1`, `ap2` or `mc-N`. Methods that get one `Batch` share its stem."""
        task, method = self.task, Method(method)
        graph = task.graph(method, calibration, input_variance)
        batch = inputs if isinstance(inputs, Batch) else Batch(task.network_input(inputs))
        settings = Settings(
            method.samples, seed, input_variance, task.temperature(method, calibration), cancelled
        )
        return task.scores(self._outputs(graph, self.load(graph), batch, settings), method, calibration)

    def load(self, graph: Graph) -> Session | Branch:
        if graph not in self._loaded:
            with self._loading:
                if graph not in self._loaded:
                    self._loaded[graph] = self._open(graph)
                    release_freed_memory()
        return self._loaded[graph]

    def needs_stem(self, session: Runnable) -> bool:
        return self.stem is not None and not set(self.stem.output_names).isdisjoint(session.input_names)

    def outputs_to_check(self, graph: Graph, session: Runnable, inputs: NDArray[Any]) -> Columns:
        """A graph's own outputs, under the settings of the stored checks."""
        batch = Batch(self.task.network_input(inputs))
        return self._outputs(graph, session, batch, Settings(CHECK_SAMPLES, CHECK_SEED, CHECK_INPUT_VARIANCE))

    def _outputs(self, graph: Graph, session: Runnable, batch: Batch, settings: Settings) -> Columns:
        if self.stem and batch.stem_s is None and self.needs_stem(session):
            start = time.perf_counter()
            batch.values |= self._in_passes(self.stem, batch, {})
            batch.stem_s = time.perf_counter() - start
        if graph.family != Method.MC:
            return self._in_passes(session, batch, settings.feeds())
        groups = Sampler(session, self._rows(graph)).groups(batch.values, settings)
        tempered = (
            (block.astype(np.float64) / settings.temperature for block in blocks) for blocks in groups
        )
        with np.errstate(invalid="ignore"):  # an overflow is refused later, by its row
            return joined([self.task.tally(blocks) for blocks in tempered])

    def _in_passes(self, session: Runnable, batch: Batch, fixed: Columns) -> Columns:
        parts = []
        for start in range(0, len(batch.tensor), self.pass_size):
            rows = slice(start, start + self.pass_size)
            feeds = {
                name: fixed[name] if name in fixed else batch.values[name][rows]
                for name in session.input_names
            }
            parts.append(dict(zip(session.output_names, session.run(feeds), strict=True)))
        return joined(parts)

    def _rows(self, graph: Graph) -> int:
        """How many samples run at a time."""
        after_stem = None if graph.input_noise else self.manifest.largest_sampled_activation
        return chunk_rows(after_stem or self.manifest.largest_activation, self.device.name)

    def _open_branches(self, names: list[str]) -> dict[str, Branch]:
        """Nothing, unless the graphs repeat large matrices after the stem too."""
        with self._blaming(MC.name):
            if self.device.name != "cpu" or not is_worth_joining(self._outline(MC.name)):
                return {}
            outline = as_branches({name: self._outline(name) for name in names})
            session = self._session(outline)
        return {name: Branch(session, outline, name) for name in names}

    def _open(self, graph: Graph) -> Session | Branch:
        with self._blaming(graph.name):
            rows = self._rows(graph) if graph.family == Method.MC else None
            session = self._branches.get(graph.name) or self._session(self._outline(graph.name), rows)
            self._check(graph, session)
        return session

    def _outline(self, name: str) -> ModelProto:
        outline = self.bundle.outline(name)
        return starting_from(self._shared, outline) if self._shared else outline

    def _session(self, outline: ModelProto, max_rows: int | None = None) -> Session:
        max_rows = max_rows or min(self.pass_size, self.device.batch_size)
        rounding = self._rounding if any(v.name.endswith("input") for v in outline.graph.input) else 1.0
        model = self.bundle.with_weights(outline)
        return Session(model, self.device, native=self._native, max_rows=max_rows, rounding=rounding)

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Ap2Error:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise BundleError(f"{self.bundle.path / name}.onnx does not run: {error}") from error

    def _check(self, graph: Graph, session: Session | Branch) -> None:
        task, stored, where = self.task, self.bundle.checks(), f"{self.bundle.path / graph.name}.onnx"
        outputs = self.outputs_to_check(graph, session, stored[task.checked_on])
        if (width := next(iter(outputs.values())).shape[1]) != len(task.output_names):
            raise BundleError(f"{where} has {width} outputs, unlike its manifest.")
        outputs.pop("distance", None)  # stored as a novelty, which depends on the manifest's quantiles
        for field, found in outputs.items():
            error = relative_error(found, stored[f"{graph.name}/{field}"])
            if not error <= CHECK_TOLERANCE * max(session.tolerance_factor, self._rounding):
                raise BundleError(
                    f"{where} gives {field} that are off by {error:.2g} from its stored check on "
                    f"{self.device.name}. Its manifest was edited, or this hardware computes it wrongly in "
                    f"{self.manifest.precision}."
                )


def relative_error(found: Floats, expected: Floats) -> float:
    """The largest difference: absolute for values up to 1, and relative to the largest value beyond."""
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))
