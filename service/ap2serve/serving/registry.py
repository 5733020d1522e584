"""The models in service, kept in step with their folders."""

import gc
import logging
import math
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from queue import Empty, SimpleQueue

from ap2serve.backend.devices import Device
from ap2serve.backend.memory import release_freed_memory
from ap2serve.bundle.files import DEFAULT_MODEL, find_bundles, model_name, resolve
from ap2serve.errors import Ap2Error, BundleError, OptionError
from ap2serve.inference.model import Model
from ap2serve.inference.options import as_flags
from ap2serve.serving.defaults import announce_default_promises, why_no_decisions
from ap2serve.serving.logs import log, logger
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.settings import Settings
from ap2serve.serving.worker import ServedModels
from ap2serve.tasks import open_bundle
from ap2serve.text import encodable, quoted

_Fingerprint = tuple[tuple[str, int, int, int], ...]

_SMALL_ACTIVATION = 65_536
_BUILT_IN = ("cifar10", "fashion-mnist", "mnist")


class UnknownModelError(Ap2Error):
    """No model in service has that name or version."""

    code = "unknown_model"
    status = 404


@dataclass(frozen=True)
class _Entry:
    """A version folder as last seen. It has both a model and a refusal if its new files are bad."""

    place: Path  # the --models under which it was found
    fingerprint: _Fingerprint
    model: Model | None
    refusal: str | None = None
    missing: bool = False


class Registry:
    """Requests read tables that are replaced whole, and keep the model they found, so a reload fails none."""

    def __init__(
        self, settings: Settings, device: Device, metrics: Metrics, others: ServedModels | None = None
    ) -> None:
        """`others` is what the running workers serve, if this one replaces one of them."""
        default = settings.default_model
        # Not resolved: a link that is pointed elsewhere must be followed at the next scan.
        self._places = [p if find_bundles(p) else resolve(p) for p in settings.models] or [
            resolve(DEFAULT_MODEL)
        ]
        self._built_in_only = settings.built_in_only
        self._device = device
        self._spare_a_core = settings.threads is None
        self._metrics = metrics
        self._promises = settings.promises
        self._keep_versions = settings.keep_versions or math.inf
        self._unloaded: list[weakref.ref[Model]] = []
        self._chosen_default, self._default = default, others.default if others else None
        self._entries: dict[Path, _Entry] = {}
        self._served: dict[Path, Model] = {}
        self._orders: SimpleQueue[bool] = SimpleQueue()  # for `watch`: whether to scan again, or to stop
        self.models: dict[str, dict[int, Model]] = {}  # by name, then by ascending version
        self.refused: dict[str, str] = {}  # bundle -> cause
        if others is None:
            for path in self._found():
                self._check_access(path)
        self.refresh()
        for place in self._places:
            # A replacement goes on without a place that has emptied, as the others do.
            if not self.models or not (others or self._served.keys() & find_bundles(place)):
                raise BundleError(f"No bundle in {place} can be served. {' '.join(self.refused.values())}")
        newest = [self.find(name) for name in self.models] if self._promises else []
        causes = [
            why_no_decisions(model, self._promises) for model in newest if "max_error" in model.task.takes
        ]
        if causes and all(causes) and not settings.store:  # with one, labels can be gathered meanwhile
            raise OptionError(f"No model can give decisions at {as_flags(self._promises)}. {causes[0]}")
        if others is None:
            if clash := next(iter(self._choose_served().values()), None):
                raise OptionError(clash)
            self._default = self.find(default).name if default else self._default
        elif self.refused and (lacking := others.versions - self.served().versions):
            # Or a request would fail, or get an older version, whenever it came to this worker.
            names = ", ".join(f"{name}/{version}" for name, version in sorted(lacking))
            raise BundleError(f"The other workers serve {names}. {' '.join(self.refused.values())}")

    @property
    def default(self) -> str | None:
        return self._default if self._default in self.models else None

    def served(self) -> ServedModels:
        versions = frozenset((name, version) for name, some in self.models.items() for version in some)
        return ServedModels(self._default, versions)

    def find(self, name: str | None, version: int | None = None) -> Model:
        models = self.models
        name = name or self._default
        if name is None:
            raise OptionError(
                f"Several models are served: {', '.join(models)}. "
                "Name one in `model`, or set --default-model.",
                code="model_required",
            )
        alike = (versions for known, versions in models.items() if known.casefold() == name.casefold())
        versions = models.get(name) or next(alike, None)
        if versions is None:
            raise UnknownModelError(f"There is no model {quoted(name)}. Served here: {', '.join(models)}.")
        if version is not None and version not in versions:
            served = ", ".join(map(str, versions))
            raise UnknownModelError(f"{name} has no version {quoted(version)} in service, only {served}.")
        return versions[version or max(versions)]

    def classifier(self, name: str | None, version: int | None = None) -> Model:
        model = self.find(name, version)
        model.task.check_reads("image")
        return model

    def watch(self, interval_s: float) -> None:
        """Scans at each interval, unless it is 0, and at each `rescan`, until `close`."""
        while True:
            with suppress(Empty):
                if not self._orders.get(timeout=interval_s or None):
                    return
            try:
                self.refresh()
                self._give_memory_back()
            except Exception:  # a volume that is away for a moment must not end reloading for good
                logger.exception("The model folder could not be scanned")

    def rescan(self) -> None:
        """Safe in a signal handler."""
        self._orders.put(True)

    def close(self) -> None:
        self._orders.put(False)

    def refresh(self) -> None:
        present, entries = self._found(), {}
        kept: Counter[tuple[Path, str | None]] = Counter()
        for path, place in reversed(present.items()):  # newest first; one that does not load is not counted
            if kept[model := (place, _name_from_folder(path, place))] < self._keep_versions:
                entries[path] = self._checked(path, place)
                kept[model] += entries[path].model is not None
        nothing_left = not any(entry.model for entry in entries.values())
        for path, entry in self._entries.items():
            if path in entries or entry.model is None:
                continue
            # One scan of grace covers a folder that is being replaced; an empty server helps nobody.
            if nothing_left or not (entry.missing or path in present):
                entries[path] = replace(entry, missing=True)
            else:
                log(logging.INFO, "model unloaded", model=entry.model.name, version=entry.model.version)
        before = {entry.model for entry in self._entries.values() if entry.model}
        self._entries = dict(sorted(entries.items()))
        clashes = self._choose_served()
        loaded = sorted(self._served.values(), key=lambda m: (m.name, m.version))
        self.models = {model.name: {m.version: m for m in loaded if m.name == model.name} for model in loaded}
        causes = {self._label(p, e.place): e.refusal or clashes.get(p) for p, e in self._entries.items()}
        refused = {bundle: cause for bundle, cause in causes.items() if cause}
        for bundle, cause in sorted(refused.items() - self.refused.items()):
            log(logging.ERROR, "bundle refused", bundle=bundle, error=cause)
        self.refused = refused
        # A lone model stays the default when others join it, so that its clients keep working.
        if not self._chosen_default and self._default not in self.models:
            self._default = next(iter(self.models)) if len(self.models) == 1 else None
        self._unloaded += map(weakref.ref, before - {entry.model for entry in entries.values()})
        self._metrics.set_models(loaded)
        self._metrics.refused_bundles.set(len(self.refused))

    def _found(self) -> dict[Path, Path]:
        """Each version folder, with its place."""
        return {path: place for place in self._places for path in find_bundles(place)}

    def _choose_served(self) -> dict[Path, str]:
        """A name stays with the folder that had it first. Gives the causes for which others are left out."""
        served: dict[Path, Model] = {}
        clashes = {}
        for path in sorted(self._entries, key=lambda path: path not in self._served):
            if (model := self._entries[path].model) is None:
                continue
            namesakes = (other for other in served if served[other].name == model.name)
            rivals = (o for o in namesakes if o.parent != path.parent or served[o].version == model.version)
            if rival := next(rivals, None):
                advice = "Put both in one folder of models, where each goes by its folder's name."
                clashes[path] = encodable(f"{rival} and {path} are both named {model.name}. {advice}")
            else:
                served[path] = model
        self._served = served
        return clashes

    def _check_access(self, path: Path) -> None:
        built_in = Path(str(files("ap2models"))).resolve()
        if self._built_in_only and path.resolve().parent not in [built_in / name for name in _BUILT_IN]:
            raise OptionError(
                f"{path} is your own model, and anyone who can reach this machine could use it. "
                "Give --api-key (AP2_API_KEY), or --no-auth (AP2_NO_AUTH=1) if that is what you want."
            )

    def _check_decisions(self, model: Model) -> None:
        if model.name in self.models and (cause := why_no_decisions(model, self._promises)):
            current = self.find(model.name)
            if model.version >= current.version and not why_no_decisions(current, self._promises):
                raise BundleError(f"It would end the decisions that version {current.version} gives. {cause}")

    def _give_memory_back(self) -> None:
        """A request may hold an unloaded model a little longer, so this waits until it is really gone."""
        if not self._unloaded:
            return
        gc.collect()
        self._unloaded = [model for model in self._unloaded if model() is not None]
        release_freed_memory()

    def _checked(self, path: Path, place: Path) -> _Entry:
        known, fingerprint = self._entries.get(path), _fingerprint(path)
        if not _name_from_folder(path, place):  # a new version can rename the model
            fingerprint += ((model_name(path) or "", 0, 0, 0),)
        if known and known.fingerprint == fingerprint:
            return replace(known, missing=False)
        try:
            model = self._load(path, place)
            self._check_decisions(model)
        except Exception as error:  # whatever is wrong with one bundle, the others must go on
            cause = encodable(
                str(error) if isinstance(error, Ap2Error) else f"{path} does not load: {error!r}"
            )
            return _Entry(place, fingerprint, known.model if known else None, cause)
        log(
            logging.INFO,
            "model loaded",
            model=model.name,
            version=model.version,
            kernels=model.runtime.kernels,
            threads=model.runtime.device.threads,
        )
        if self._promises:
            announce_default_promises(model, self._promises)
        return _Entry(place, fingerprint, model)

    def _load(self, path: Path, place: Path) -> Model:
        self._check_access(path)
        bundle, device = open_bundle(path), self._device
        if bundle.manifest.largest_activation > _SMALL_ACTIVATION:
            # Its nodes are long, so spinning between them saves little, and takes cores from decoding.
            device = replace(device, spins=False)
        elif self._spare_a_core:  # for the event loop, which has as much to do as a small model has
            device = replace(device, threads=max(1, device.threads - 1))
        return Model(bundle, device, _name_from_folder(path, place))

    def _label(self, path: Path, place: Path) -> str:
        if len(self._places) > 1:
            return encodable(path.as_posix())
        return encodable(path.relative_to(place).as_posix() if path != place else path.name)


def _name_from_folder(path: Path, place: Path) -> str | None:
    """In a folder of models each goes by its folder's name."""
    parts = path.relative_to(place).parts
    return encodable(parts[0]) if len(parts) == 2 or (parts and not parts[0].isdigit()) else None


def _fingerprint(folder: Path) -> _Fingerprint:
    """Changes when any file does. The change time catches copies that keep the modification time."""
    try:
        stats = sorted((path.name, path.stat()) for path in folder.iterdir() if path.is_file())
    except OSError:
        return ()
    return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)
