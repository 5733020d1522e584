"""A file for each family of ops, with its converters, rules, traits and ONNX forms. All are imported here."""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
