"""A loaded bundle, under the name and version by which requests find it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ap2serve.bundle import Bundle
from ap2serve.devices import Device
from ap2serve.manifest import Manifest
from ap2serve.runtime import Runtime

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


def load_model(path: Path, device: Device, name: str | None = None, *, spare_a_core: bool = False) -> Model:
    """With `spare_a_core`, a small model leaves one core to the event loop, which has as much to do as it has."""
    bundle = Bundle.open(path)
    manifest = bundle.manifest
    if spare_a_core and manifest.largest_activation <= _SMALL_ACTIVATION:
        device = replace(device, threads=max(1, device.threads - 1))
    return Model(name or manifest.name, manifest.version, Runtime(bundle, device), bundle.samples())
