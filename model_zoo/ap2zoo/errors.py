"""Errors about models. Those about data and bundles are in `ap2serve.errors`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ap2serve.errors import Ap2Error


class ModelError(Ap2Error):
    """A model cannot be traced, has no rule for a layer, or disagrees with its export."""

    code = "invalid_model"


@contextmanager
def explained(failure: str, advice: str = "") -> Iterator[None]:
    """For calls into a library or the user's own code, which may raise anything."""
    try:
        yield
    except Ap2Error:
        raise
    except Exception as error:
        raise ModelError(f"{failure}: {first_line(error)}\n{advice}".strip()) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
