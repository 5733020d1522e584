"""Runs a regression bundle's graphs on a device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ap2serve.backend.devices import Device
from ap2serve.backend.sessions import Session
from ap2serve.errors import Ap2Error, BundleError, DataError
from ap2serve.format.bundle import RegressionBundle
from ap2serve.inference.runtime import CHECK_SAMPLES, CHECK_SEED, CHECK_TOLERANCE, relative_error
from ap2serve.inference.sampling import Sampler, chunk_rows
from ap2serve.regression.manifest import means_and_stds, standardise
from ap2serve.scores import Floats, family

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Normal(NamedTuple):
    """Each is (rows, targets). `ap1` has no variance."""

    mean: Floats
    variance: Floats | None = None


class RegressionRuntime:
    """Thread-safe. It exists only if every graph reproduces the bundle's stored outputs on this device."""

    def __init__(self, bundle: RegressionBundle, device: Device, *, native: bool = True) -> None:
        self.manifest = bundle.manifest
        self.device = device
        self._centre, self._unit = means_and_stds(self.manifest.targets)
        self._pass_size = chunk_rows(self.manifest.largest_activation, device.name)

        def session(name: str) -> Session:
            return Session(bundle.graph(name), device, native=native)

        try:
            self._sessions = {name: session(name) for name in ("ap1", "ap2")}
            self._sampler = Sampler(session("mc-stem"), session("mc"), self._pass_size)
            self._check(bundle)
        except Ap2Error:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise BundleError(f"The graphs of {bundle.path} do not run: {error}") from error
        self.kernels: str = self._sessions["ap2"].kernels

    def run(
        self,
        rows: Floats,
        method: str,
        *,
        calibration: str = "full",
        seed: int = 0,
        cancelled: Callable[[], bool] | None = None,
    ) -> Normal:
        """By `ap1`, `ap2` or `mc-N`. Rows and results are in the user's units."""
        fitted = self.manifest.calibration
        with np.errstate(over="ignore", invalid="ignore"):
            mean, variance = self._raw(standardise(rows, self.manifest.inputs), method, seed, cancelled)
            if variance is not None:
                if method == "ap2" and calibration != "none":
                    variance = variance * np.array(fitted.variance_match)
                if calibration == "full":
                    variance = fitted.noise.predictive_variance(variance)
                variance = variance * self._unit**2
            normal = Normal(mean * self._unit + self._centre, variance)
        if not all(np.abs(values).max() <= _FLOAT32_MAX for values in normal if values is not None):
            raise DataError("The model overflows on this input. Check its scale.", code="invalid_input")
        return normal

    def _raw(
        self, inputs: Floats, method: str, seed: int, cancelled: Callable[[], bool] | None = None
    ) -> Normal:
        if family(method) == "mc":
            return Normal(*self._sampler.moments(inputs, int(method.removeprefix("mc-")), seed, cancelled))
        starts = range(0, len(inputs), self._pass_size)
        parts = [self._sessions[method].run({"input": inputs[i : i + self._pass_size]}) for i in starts]
        return Normal(*map(np.concatenate, zip(*parts, strict=True)))

    def _check(self, bundle: RegressionBundle) -> None:
        stored = bundle.checks()
        inputs = standardise(stored["rows"], self.manifest.inputs)
        for method in ("ap1", "ap2", f"mc-{CHECK_SAMPLES}"):
            where = f"{bundle.path / family(method)}.onnx"
            normal = self._raw(inputs, method, CHECK_SEED)
            if normal.mean.shape[1] != len(self.manifest.targets):
                raise BundleError(f"{where} has {normal.mean.shape[1]} targets, unlike its manifest.")
            for field, found in normal._asdict().items():
                error = 0 if found is None else relative_error(found, stored[f"{family(method)}/{field}"])
                if not error <= CHECK_TOLERANCE:
                    raise BundleError(
                        f"{where} gives a {field} that is off by {error:.2g} from its stored check on "
                        f"{self.device.name}. Its manifest was edited, or this hardware computes it wrongly."
                    )
