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
COST_ON_A_GPU = "ap2 launches about ten times as many kernels as a plain pass"

# For each library: what its absence costs, and what builds it.
_WITHOUT = {
    "_cpu": ("the slower ONNX functions are used", "install a C++17 compiler and reinstall ap2serve"),
    "_cuda": (
        f"the GPU runs the ONNX functions, in which {COST_ON_A_GPU}",
        "install g++, unset AP2_BUILD_CUDA and reinstall ap2serve",
    ),
}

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
    library = _find("_cpu")
    if wanted not in ("auto", library and library.kernels):
        best = f"{library.kernels} (or a narrower one of avx2 and portable), " if library else ""
        raise DeviceError(f"AP2_KERNELS={wanted} cannot run here. Unset it, or choose {best}{FUNCTIONS}.")
    return library


def cuda_library() -> Library | None:
    return None if os.environ.get("AP2_KERNELS") == FUNCTIONS else _find("_cuda")


def _find(stem: str) -> Library | None:
    path = FOLDER / f"{stem}.abi3.so"
    handle = _load(path, *_WITHOUT[stem])
    return None if handle is None else Library(path, handle.ap2_kernels().decode())


@cache
def _load(path: Path, cost: str, remedy: str) -> ctypes.CDLL | None:
    """The handle is kept for good, so the library outlives every session that uses it."""
    try:
        handle = ctypes.CDLL(str(path))
    except OSError as error:
        logger.warning(
            "The native kernels %s, so %s. To get the kernels, %s with `pip install --no-cache-dir`.",
            f"do not load ({error})" if path.exists() else "were not built",
            cost,
            remedy,
        )
        return None
    handle.ap2_kernels.restype = ctypes.c_char_p
    return handle
