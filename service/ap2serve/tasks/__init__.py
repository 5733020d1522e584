"""The kinds of model. Each file here that defines a `Task` with a name adds one."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from ap2serve.format.bundle import Bundle, read_bundle
from ap2serve.inference.task import TASKS, Task

__all__ = ["TASKS", "open_bundle"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def open_bundle(path: Path, kind: Callable[..., Task] = Task) -> Bundle:
    """One version's folder, with the manifest that its task defines. A task that is not of `kind` is refused."""
    bundle = read_bundle(path, {name: task.manifest_type for name, task in TASKS.items()})
    TASKS[bundle.manifest.task](bundle.manifest).expect(kind)
    return bundle
