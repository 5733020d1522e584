"""A loaded bundle, under the name and version by which requests find it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ap2serve.backend.devices import Device
from ap2serve.format.bundle import Bundle, RegressionBundle, open_bundle
from ap2serve.format.manifest import Manifest
from ap2serve.inference.runtime import Runtime
from ap2serve.regression.manifest import RegressionManifest
from ap2serve.regression.runtime import RegressionRuntime

_SMALL_ACTIVATION = 65_536


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    version: int
    runtime: Runtime
    samples: dict[str, bytes]
    warm: set[tuple[object, ...]] = field(default_factory=set)  # the kinds of request that have run once

    @property
    def manifest(self) -> Manifest:
        return self.runtime.manifest


@dataclass(frozen=True, eq=False)
class RegressionModel:
    name: str
    version: int
    runtime: RegressionRuntime

    @property
    def manifest(self) -> RegressionManifest:
        return self.runtime.manifest


AnyModel = Model | RegressionModel


def load_model(path: Path, device: Device) -> Model:
    """A classifier."""
    return _classifier(Bundle.open(path), device)


def load_any_model(
    path: Path, device: Device, name: str | None = None, *, spare_a_core: bool = False
) -> AnyModel:
    """With `spare_a_core`, a small model leaves one core to the event loop, which has as much to do as it has."""
    bundle = open_bundle(path)
    manifest = bundle.manifest
    if spare_a_core and manifest.largest_activation <= _SMALL_ACTIVATION:
        device = replace(device, threads=max(1, device.threads - 1))
    if isinstance(bundle, RegressionBundle):
        return RegressionModel(name or manifest.name, manifest.version, RegressionRuntime(bundle, device))
    return _classifier(bundle, device, name)


def _classifier(bundle: Bundle, device: Device, name: str | None = None) -> Model:
    manifest = bundle.manifest
    return Model(name or manifest.name, manifest.version, Runtime(bundle, device), bundle.samples())
