"""What `ap2 serve` was told. docs/serving.md explains each setting."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS
from ap2serve.inference.options import PROMISES


@dataclass(frozen=True)
class Settings:
    models: tuple[Path, ...] = ()
    default_model: str | None = None
    max_error: float | None = None
    max_miss: dict[str, float] | None = None
    reload_s: float = 2.0
    keep_versions: int | None = None

    store: str | None = field(default=None, repr=False)
    audit_share: float = 0.02
    store_max_mb: float = 10_000.0
    store_max_days: float = 30.0

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    no_auth: bool = False
    built_in_only: bool = False  # other machines can connect with no key, and nobody asked for that
    cors_origins: tuple[str, ...] = ()
    root_path: str = ""

    device: str = "auto"
    threads: int | None = None
    workers: int = 1
    gpu_memory_mb: float | None = None

    max_batch: int | None = None
    max_queue: int = 256
    max_body_mb: float = 128.0
    max_megapixels: float = DEFAULT_MAX_MEGAPIXELS
    max_images: int = 256
    max_samples: int = 10_000
    timeout_s: float = 60.0
    drain_s: int = 0

    log_level: str = "info"
    log_format: str = "auto"

    @cached_property
    def promises(self) -> dict[str, object]:
        """Those for requests that give none."""
        return {name: value for name in PROMISES if (value := getattr(self, name))}

    @property
    def stop_s(self) -> float:
        """The longest that stopping may take."""
        return self.drain_s + self.timeout_s + 5

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 1e6)
