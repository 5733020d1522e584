"""What decides an output's rows. It is stored with them, so that rows of two kinds are never mixed."""

import hashlib
from typing import Any, Self

from pydantic import BaseModel

from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.errors import OptionError
from ap2serve.inference.options import Options, as_flags, parse_options


class Job(BaseModel):
    model: str
    version: int
    fingerprint: str  # of the manifest, which holds the calibration and every other file's checksum
    classes: list[str]
    options: dict[str, Any]  # without their defaults, so that a later release's new option changes nothing

    @classmethod
    def of(cls, manifest: ImageManifest, options: Options) -> Self:
        chosen = options.model_dump(mode="json", exclude={"model", "version"}, exclude_defaults=True)
        return cls(
            model=manifest.name,
            version=manifest.version,
            fingerprint=_fingerprint(manifest, manifest.name),
            classes=manifest.classes,
            options={name: value for name, value in chosen.items() if value != []},
        )

    @property
    def parsed_options(self) -> Options:
        return parse_options(self.options.items())

    def check_resumed_by(self, manifest: ImageManifest, options: Options, where: str) -> None:
        """A run that names no seed takes this job's. The model may have been renamed."""
        other = self.of(manifest, options)
        if _fingerprint(manifest, self.model) != self.fingerprint:
            same_name = (other.model, other.version) == (self.model, self.version)
            new = "another bundle of that name" if same_name else f"{other.model} version {other.version}"
            raise OptionError(
                f"{where} holds the scores of {self.model} version {self.version}, and this is {new}. "
                "Name that model and version, or choose another --out."
            )
        wanted = {"seed": self.options.get("seed")} | other.options
        changed = [name for name in self.options | wanted if self.options.get(name) != wanted.get(name)]
        if changed:
            first, now = (
                as_flags({name: run.get(name) for name in changed}) for run in (self.options, wanted)
            )
            raise OptionError(
                f"{where} was scored with {first}, and this run has {now}. "
                "Repeat the first options, or choose another --out."
            )


def _fingerprint(manifest: ImageManifest, name: str) -> str:
    """Stored jobs depend on this text, which names no format after the first, and nothing that migration adds."""
    left_out = {"factorised", "format_version" if manifest.format_version > 1 else "noise"}
    described = manifest.model_copy(update={"name": name}).model_dump_json(
        exclude=left_out, exclude_defaults=True
    )
    return hashlib.sha256(described.encode()).hexdigest()
