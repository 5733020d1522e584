"""Finding the native op libraries that `pip install` built."""

import ctypes
import logging
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ap2serve.errors import DeviceError

FUNCTIONS = "onnx-functions"
FOLDER = Path(__file__).parent

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Library:
    path: Path
    kernels: str  # avx512, avx2, portable or cuda


def cpu_library() -> Library | None:
    """The widest kernels this CPU runs, or those that AP2_KERNELS names. None means the ONNX functions."""
    wanted = os.environ.get("AP2_KERNELS") or "auto"
    if wanted == FUNCTIONS:
        return None
    library = _find("_cpu", "a C++17 compiler")
    if wanted not in ("auto", library and library.kernels):
        best = f"{library.kernels} (or a narrower one of avx2 and portable), " if library else ""
        raise DeviceError(f"AP2_KERNELS={wanted} cannot run here. Unset it, or choose {best}{FUNCTIONS}.")
    return library


def cuda_library() -> Library | None:
    return _find("_cuda", "nvcc")


def _find(stem: str, compiler: str) -> Library | None:
    path = FOLDER / f"{stem}.abi3.so"
    handle = _load(path, compiler)
    return None if handle is None else Library(path, handle.ap2_kernels().decode())


@cache
def _load(path: Path, compiler: str) -> ctypes.CDLL | None:
    """The handle is kept for good, so the library outlives every session that uses it."""
    try:
        handle = ctypes.CDLL(str(path))
    except OSError as error:
        logger.warning(
            "The native kernels %s, so the slower ONNX functions are used. "
            "To get the kernels, install %s and reinstall ap2serve with `pip install --no-cache-dir`.",
            f"do not load ({error})" if path.exists() else "were not built",
            compiler,
        )
        return None
    handle.ap2_kernels.restype = ctypes.c_char_p
    return handle
