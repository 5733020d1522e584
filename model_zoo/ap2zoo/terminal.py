"""Prints what the zoo logs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import click

from ap2serve.text import printable


class _Terminal(logging.Handler):
    def __init__(self, err: bool) -> None:
        super().__init__()
        self._err = err

    def emit(self, record: logging.LogRecord) -> None:
        text = "\n".join(map(printable, record.getMessage().split("\n")))
        click.echo(f"Warning: {text}" if record.levelno >= logging.WARNING else text, err=self._err)


@contextmanager
def printing(*, err: bool) -> Iterator[None]:
    """To standard error or output. Where these are nested, the outermost decides."""
    logs, terminal = [logging.getLogger(name) for name in ("ap2zoo", "ap2serve.tables")], _Terminal(err)
    for log in logs:
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
        if not any(isinstance(handler, _Terminal) for handler in log.handlers):
            log.addHandler(terminal)
    try:
        yield
    finally:
        for log in logs:
            log.removeHandler(terminal)
