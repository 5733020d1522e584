"""Finding and reading bundles. docs/bundles.md describes the format."""

import copy
import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Generic, Self

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from pydantic import ValidationError
from typing_extensions import TypeVar

from ap2serve.bundle.large_file import LARGE_BYTES, LargeFile
from ap2serve.bundle.manifest import FORMAT_VERSION, Manifest
from ap2serve.bundle.unexported import export_advice
from ap2serve.errors import BundleError, first_problem
from ap2serve.text import quoted

DEFAULT_MODEL = "fashion-mnist"
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
CHECKS = "checks.npz"
SAMPLE_PREFIX = "sample-"

AnyManifest = TypeVar("AnyManifest", bound=Manifest, default=Any)


@dataclass(frozen=True)
class Bundle(Generic[AnyManifest]):
    """Read and verified when it is opened, so that files changed on disk cannot reach a model in use."""

    path: Path
    manifest: AnyManifest
    files: Mapping[str, bytes | LargeFile] = field(repr=False)

    def file(self, name: str, span: slice = slice(None)) -> bytes:
        if name not in self.files:
            raise BundleError(f"The manifest of {self.path} lists no {name}. Export the bundle again.")
        return self.files[name][span]

    def amended(self, **fields: Any) -> Self:
        """With these fields of the manifest."""
        return replace(self, manifest=self.manifest.model_copy(update=fields))

    def has(self, graph: str) -> bool:
        return f"{graph}.onnx" in self.files

    def graph(self, name: str) -> onnx.ModelProto:
        return self.with_weights(self.outline(name))

    def outline(self, name: str) -> onnx.ModelProto:
        """A graph without its weights, which on disk all graphs share as external data."""
        try:
            return onnx.load_from_string(self.file(f"{name}.onnx"))
        except DecodeError as error:
            raise self._not_a_graph(name, error) from error

    def with_weights(self, outline: onnx.ModelProto) -> onnx.ModelProto:
        model = copy.deepcopy(outline)
        try:
            for tensor in model.graph.initializer:
                if tensor.data_location == onnx.TensorProto.EXTERNAL:
                    where = {entry.key: entry.value for entry in tensor.external_data}
                    start = int(where["offset"])
                    tensor.raw_data = self.file(where["location"], slice(start, start + int(where["length"])))
                    tensor.data_location = onnx.TensorProto.DEFAULT
                    del tensor.external_data[:]
        except (KeyError, ValueError) as error:
            raise self._not_a_graph(model.graph.name, error) from error
        return model

    def checks(self) -> dict[str, NDArray[Any]]:
        """Stored inputs, and what each graph must give for them."""
        content = self.file(CHECKS)
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                return dict(arrays)
        except Exception as error:  # zip, zlib and numpy each raise their own
            raise BundleError(f"{self.path / CHECKS} cannot be read: {error}") from error

    def samples(self) -> dict[str, bytes]:
        """Example pictures, by file name."""
        return {name: self.file(name) for name in self.files if name.startswith(SAMPLE_PREFIX)}

    def _not_a_graph(self, name: str, error: Exception) -> BundleError:
        return BundleError(f"{self.path / name}.onnx is not a graph of a bundle: {error}")


def read_bundle(path: Path, schemas: Mapping[str, type[Manifest]]) -> Bundle:
    """`schemas` are the manifests' classes, by task."""
    fields = {"task": "classification"} | _manifest_fields(path) | {"name": model_name(path)}
    if (schema := schemas.get(str(fields["task"]))) is None:
        raise BundleError(f"{path} has a task that this release does not know. Upgrade ap2serve.")
    try:
        manifest = schema.model_validate(fields)
    except ValidationError as error:
        raise _refusal(path / MANIFEST, error) from error
    return Bundle(
        path, manifest, {name: _verified(path / name, sha) for name, sha in manifest.checksums.items()}
    )


def model_name(version: Path) -> str | None:
    """All versions in a folder are one model. It is named after the folder in which the newest was written."""
    for path in reversed(versions_in(version.parent) if _number(version) else [version]):
        with suppress(BundleError):  # half copied, say
            if isinstance(name := _manifest_fields(path).get("name"), str) and name:
                return name
    return None


def _verified(path: Path, checksum: str) -> bytes | LargeFile:
    with _reading(path):
        content = LargeFile(path) if path.stat().st_size > LARGE_BYTES else path.read_bytes()
    if checksum != (
        content.checksum if isinstance(content, LargeFile) else hashlib.sha256(content).hexdigest()
    ):
        raise BundleError(f"{path} does not match its checksum: it is damaged or half copied. Copy it again.")
    return content


def find_bundles(folder: Path) -> list[Path]:
    """The version folders in a bundle, a model's folder or a folder of models, oldest version first."""
    if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):  # noqa: PTH112
        raise BundleError(f"{folder} cannot be read: permission denied. Let this user read and enter it.")
    if has_manifest(folder):
        return [folder]
    versions = versions_in(folder)
    if any(map(has_manifest, versions)):
        return versions
    found = []
    for child in _subfolders(folder):
        found += [child] if has_manifest(child) else versions_in(child)
    # Half-copied versions count too, so that they are refused by name and not passed over.
    return sorted(found or versions, key=lambda path: (path.parent, _number(path), path.name))


def versions_in(folder: Path) -> list[Path]:
    return sorted((child for child in _subfolders(folder) if _number(child)), key=_number)


def resolve(model: str | Path, version: int | None = None) -> Path:
    """The folder of one version, by default the highest, of a built-in name or a path."""
    built_in = Path(str(files("ap2models")))
    names = [child.name for child in _subfolders(built_in) if versions_in(child)]
    folder = Path(model).expanduser()
    if str(model) in names and not (folder.is_dir() and find_bundles(folder)):
        folder = built_in / model
    if folder.name == MANIFEST:
        folder = folder.parent
    if os.path.isfile(folder) and has_manifest(folder.parent):  # noqa: PTH113
        raise BundleError(f"{model} is one file of a bundle. Name its folder, {folder.parent}.")
    candidates = find_bundles(folder) if os.path.isdir(folder) else []  # noqa: PTH112
    if not candidates and (advice := export_advice(str(model), folder)):
        raise BundleError(advice)
    if not os.path.isdir(folder):  # noqa: PTH112  (`is_dir` raises on a name that is too long)
        raise BundleError(f"{model} is neither a bundle's folder nor a built-in model ({', '.join(names)}).")
    if not candidates:
        raise BundleError(f"{folder} holds no bundle: there is no {MANIFEST} in it or in its versions.")
    models = sorted({str(path.parent if _number(path) else path) for path in candidates})
    if len(models) > 1:
        raise BundleError(f"{folder} holds several models. Name one of: {', '.join(models)}.")
    if version is None:
        return candidates[-1]
    versions = {_number(path) or _manifest_fields(path).get("version"): path for path in candidates}
    if version not in versions:
        raise BundleError(f"{model} has no version {version}, only {', '.join(map(str, versions))}.")
    return versions[version]


def _refusal(manifest: Path, error: ValidationError) -> BundleError:
    """A later release may add a field, or a word for one, without a new format version."""
    for fault in error.errors():
        is_new_word = fault["type"] == "literal_error" and isinstance(fault["input"], str)
        if is_new_word or fault["type"] == "extra_forbidden":
            where = quoted(".".join(map(str, fault["loc"])))
            what = f"{quoted(fault['input'])} as {where}" if is_new_word else f"the field {where}"
            return BundleError(
                f"{manifest} has {what}, which this release does not know. "
                "Upgrade ap2serve, or if the file was edited, check the spelling."
            )
    problem = first_problem(error)
    return BundleError(f"{manifest} is invalid at {problem.path or 'its top level'}: {problem.message}")


def has_manifest(folder: Path) -> bool:
    return os.access(folder / MANIFEST, os.F_OK)  # `exists` raises in a folder that may not be entered


def _number(path: Path) -> int:
    return int(path.name) if path.name.isascii() and path.name.isdigit() else 0


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if child.is_dir() and child.name[0] != ".")
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # a volume's lost+found, say
        return []


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BundleError(f"{path} cannot be read: {error.strerror}. Is the bundle whole?") from error


def _manifest_fields(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        with _reading(path):
            fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is not JSON: {error}") from error
    found = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(found, int) or found < 1:
        raise BundleError(f"{path} is not a bundle's manifest: it has no format_version.")
    if found > FORMAT_VERSION:
        raise BundleError(
            f"{folder} has format version {found}; this release reads up to {FORMAT_VERSION}. Upgrade ap2serve."
        )
    if _number(folder):  # a copy under another number is that version
        fields["version"] = _number(folder)
    return dict(fields)
