"""Errors that a user can act on. Each carries a stable code and its HTTP status."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pydantic import ValidationError


def install_command(extras: str) -> str:
    """It names a folder, because ap2serve is on no package index."""
    return f"`pip install '.[{extras}]'` in a clone of ap2serve's repository"


class Ap2Error(Exception):
    """The message names the thing, the cause and the way out."""

    code = "error"
    status = 400

    def __init__(self, message: str, *, code: str | None = None, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index
        if code is not None:
            self.code = code


class OptionError(Ap2Error):
    """An option is unknown, malformed, or more than the model can offer."""

    code = "invalid_option"


class TaskError(Ap2Error):
    """A regression model was given a classifier's work, or the other way round."""

    code = "wrong_task"


class ImageError(Ap2Error):
    """An image cannot be read."""

    code = "invalid_image"


class DataError(Ap2Error):
    """A data set cannot be read, or is not enough for the job."""

    code = "invalid_data"


class BundleError(Ap2Error):
    """A bundle is missing, damaged, too new, or fails its own checks."""

    code = "invalid_bundle"
    status = 503


class DeviceError(Ap2Error):
    """onnxruntime or the requested device is not usable."""

    code = "device_unavailable"
    status = 503


class GpuMemoryError(DeviceError):
    """The GPU's memory, or the models' share of it, is used up."""

    code = "gpu_out_of_memory"


class GpuLostError(DeviceError):
    """A fatal CUDA error has left the GPU unusable for this process. Only a new process can use it again."""

    code = "gpu_lost"


class LimitError(Ap2Error):
    """A request is beyond a stated limit."""

    code = "too_large"
    status = 413


class InvalidField(NamedTuple):
    field: str  # the outermost one; empty for a fault of the whole
    path: str  # dotted
    message: str


def first_problem(error: "ValidationError") -> InvalidField:
    first = error.errors(include_input=False)[0]
    steps = [str(step) for step in first["loc"]]
    return InvalidField("".join(steps[:1]), ".".join(steps), first["msg"].removeprefix("Value error, "))


@contextmanager
def counted_as(indices: Sequence[int]) -> Iterator[None]:
    """Turns an error's `index` within one batch into the input's place in the whole request."""
    try:
        yield
    except Ap2Error as error:
        if error.index is not None:
            error.index = indices[error.index]
        raise
