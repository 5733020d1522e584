"""The kinds of model. Each file here that defines a `Task` with a name adds one."""

from importlib import import_module
from pkgutil import iter_modules

from ap2zoo.publish.task import TASKS
from ap2zoo.tables import regression  # noqa: F401  (adds its task)

__all__ = ["TASKS"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
