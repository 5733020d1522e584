"""Runs a bundle's graphs on a device."""

import threading
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np

from ap2serve.backend.devices import Device
from ap2serve.backend.sessions import Session
from ap2serve.errors import Ap2Error, BundleError, OptionError
from ap2serve.format.bundle import Bundle
from ap2serve.inference.sampling import Cancelled, Sampler, chunk_rows
from ap2serve.scores import Floats, Scores, concatenate, family

__all__ = ["Cancelled", "Runtime"]

# The stored checks are made with these settings, so they are part of the bundle format.
CHECK_SAMPLES, CHECK_SEED, CHECK_INPUT_VARIANCE = 2, 0, 0.01
CHECK_TOLERANCE = 2e-3

# Values in one pass's largest tensor. Larger batches are split: on a CPU they only fall out of cache.
_PASS_VALUES = {"cpu": 1 << 20, "cuda": 1 << 27}


class Runtime:
    """Thread-safe. A graph is used only after it has reproduced the bundle's stored outputs on this device.

    The usual graphs load at once. Those for input noise and for uncalibrated AP2 load at their first use.
    """

    def __init__(self, bundle: Bundle, device: Device, *, native: bool = True) -> None:
        self.manifest = bundle.manifest
        self.device = device
        self._bundle, self._native = bundle, native
        self._engines: dict[str, Session | Sampler] = {}
        self._loading = threading.Lock()
        self._pass_size = max(_PASS_VALUES[device.name] // self.manifest.largest_activation, 1)
        self._quantiles = self.manifest.calibration.novelty_quantiles
        usual = ["ap2", "ap1", "mc"] if self.manifest.capabilities.dropout else ["ap2-noise", "ap1"]
        engines = [self._engine(graph) for graph in usual]
        self.kernels: str = next(engine.kernels for engine in engines if isinstance(engine, Session))

    def run(
        self,
        inputs: Floats,
        method: str,
        *,
        calibration: str = "full",
        input_variance: float = 0.0,
        seed: int = 0,
        cancelled: Callable[[], bool] | None = None,
    ) -> Scores:
        """Scores preprocessed float32 images by `ap1`, `ap2` or `mc-N`."""
        kind = family(method)
        engine = self._engine(self._graph_for(kind, calibration, input_variance))
        temperature = self.manifest.calibration.temperatures.get(kind, 1.0) if calibration == "full" else 1.0
        if isinstance(engine, Sampler):
            samples = int(method.removeprefix("mc-"))
            return engine.scores(inputs, samples, seed, temperature, input_variance, cancelled)
        if len(inputs) <= self._pass_size:
            return self._one_pass(engine, inputs, temperature, input_variance)
        starts = range(0, len(inputs), self._pass_size)
        parts = (inputs[start : start + self._pass_size] for start in starts)
        return concatenate([self._one_pass(engine, part, temperature, input_variance) for part in parts])

    def novelty(self, inputs: Floats) -> Floats | None:
        """The novelty that comes with a default `ap2` pass, for requests that make no such pass."""
        return self.run(inputs, "ap2").novelty if self.manifest.capabilities.novelty else None

    def _graph_for(self, kind: str, calibration: str, input_variance: float) -> str:
        name, offers = self.manifest.name, self.manifest.capabilities
        if input_variance and not offers.input_noise:
            raise OptionError(f"{name} cannot propagate input noise. Leave input_variance at 0.")
        if kind == "ap1":
            return kind
        if not input_variance and not offers.dropout:
            raise OptionError(
                f"{name} has no dropout, so all its variances would be zero. Set input_variance, or use ap1."
            )
        raw = kind == "ap2" and calibration == "none"
        return kind + "-noise" * bool(input_variance) + "-raw" * raw

    def _one_pass(
        self, session: Session, inputs: Floats, temperature: float, input_variance: float
    ) -> Scores:
        feeds = {"input": inputs, "temperature": np.array([temperature], np.float32)}
        if "input_variance" in session.input_names:
            feeds["input_variance"] = np.array([input_variance], np.float32)
        outputs: dict[str, Any] = dict(zip(session.output_names, session.run(feeds), strict=True))
        distances = outputs.pop("distance", None)
        if distances is not None and self._quantiles:
            outputs["novelty"] = np.array([_share_below(one, self._quantiles) for one in distances.tolist()])
        return Scores(**outputs)

    def _engine(self, graph: str) -> Session | Sampler:
        if graph not in self._engines:
            with self._loading:
                if graph not in self._engines:
                    self._engines[graph] = self._load(graph)
        return self._engines[graph]

    def _load(self, graph: str) -> Session | Sampler:
        def session(name: str) -> Session:
            return Session(self._bundle.graph(name), self.device, native=self._native)

        try:
            engine: Session | Sampler = session(graph)
            if isinstance(engine, Session) and family(graph) == "mc":
                rows = chunk_rows(self.manifest.largest_activation, self.device.name)
                engine = Sampler(session("mc-stem") if graph == "mc" else None, engine, rows)
            self._check(graph, engine)
        except Ap2Error:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise BundleError(f"{self._bundle.path / graph}.onnx does not run: {error}") from error
        return engine

    def _check(self, graph: str, engine: Session | Sampler) -> None:
        stored = self._bundle.checks()
        inputs = self.manifest.preprocessing.normalise(stored["pixels"])
        if isinstance(engine, Sampler):
            scores = engine.scores(inputs, CHECK_SAMPLES, CHECK_SEED, 1.0, CHECK_INPUT_VARIANCE)
        else:
            scores = self._one_pass(engine, inputs, 1.0, CHECK_INPUT_VARIANCE)
        where = f"{self._bundle.path / graph}.onnx"
        if scores.probabilities.shape[1] != len(self.manifest.classes):
            raise BundleError(f"{where} has {scores.probabilities.shape[1]} classes, unlike its manifest.")
        for field, found in vars(scores).items():
            if found is None or field == "novelty":
                continue
            error = relative_error(found, stored[f"{graph}/{field}"])
            if not error <= CHECK_TOLERANCE:
                raise BundleError(
                    f"{where} gives {field} that are off by {error:.2g} from its stored check on "
                    f"{self.device.name}. Its manifest was edited, or this hardware computes it wrongly."
                )


def _share_below(distance: float, quantiles: list[float]) -> float:
    """Interpolates as `np.interp` does, at a third of its fixed cost. A NaN, from an overflow, gives 1."""
    passed = bisect_right(quantiles, distance)
    if passed in (0, len(quantiles)):
        return float(passed > 0)
    low, high = quantiles[passed - 1], quantiles[passed]
    return (passed - 1 + (distance - low) / (high - low)) / (len(quantiles) - 1)


def relative_error(found: Floats, expected: Floats) -> float:
    """The largest difference: absolute for values up to 1, and relative to the largest value beyond."""
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))
