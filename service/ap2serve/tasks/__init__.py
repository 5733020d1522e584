"""The kinds of model. Each file here that defines a `Task` with a name adds one."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from ap2serve.bundle.files import Bundle, read_bundle
from ap2serve.bundle.graphs import GRAPHS
from ap2serve.bundle.migration import migrated
from ap2serve.errors import BundleError, OptionError
from ap2serve.inference.task import TASKS, Task
from ap2serve.tables import regression  # noqa: F401  (adds its task)

__all__ = ["TASKS", "open_bundle"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def open_bundle(path: Path, reads: str | None = None) -> Bundle:
    """One version's folder, with the manifest that its task defines. With `reads`, it must take that input."""
    bundle = read_bundle(path, {name: task.manifest_type for name, task in TASKS.items()})
    task = TASKS[bundle.manifest.task](bundle.manifest)
    task.check_reads(reads or task.reads)
    _check_promises(bundle, task)
    return migrated(bundle)


def _check_promises(bundle: Bundle, task: Task) -> None:
    """What an edited manifest could say that would only fail at the first request."""
    if (shape := bundle.checks()[task.checked_on].shape[1:]) != task.input_shape:
        raise BundleError(
            f"The graphs of {bundle.path} take inputs of shape {shape}, but its manifest says "
            f"{task.input_shape}. Undo the edit, or export the model again."
        )
    for graph in GRAPHS:
        with suppress(OptionError):  # the manifest does not offer it
            offered = task.graph(graph.family, "none" if graph.raw else "full", float(graph.input_noise))
            bundle.file(f"{offered.name}.onnx", slice(0))
