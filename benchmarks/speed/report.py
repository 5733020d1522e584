"""Markdown output, as docs/measurements/speed.md shows it."""

import logging
from contextlib import contextmanager

from ap2serve.backend.devices import import_onnxruntime, usable_cores


def print_hardware():
    from ap2serve.inference.bench import processor_name  # needs pydantic, which the GPU report may lack

    print(f"{processor_name()}, {usable_cores()} cores, onnxruntime {import_onnxruntime().__version__}\n")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def verdict(met):
    return "met" if met else "**missed**"


@contextmanager
def fallbacks():
    """Collects the warnings of graphs that fell back, so that a slower form is never timed unnoticed."""
    handler = logging.Handler(logging.WARNING)
    messages = []
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ap2serve").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("ap2serve").removeHandler(handler)
