"""What the report runs on, and what its checks share. Nothing here needs onnxruntime-gpu or pydantic."""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np

DEVICE = os.environ.get("AP2_DEVICE", "cuda")
TOLERANCE = 1e-3  # as in the check at load


def zoo():
    """Every version of every built-in model, by its name."""
    manifests = sorted(Path(str(files("ap2models"))).glob("*/*/manifest.json"))
    return {"/".join(path.parts[-3:-1]): path.parent for path in manifests}


def difference(found, expected):
    """Absolute for values up to 1, and relative to the largest beyond. A NaN is infinitely far."""
    error = np.abs(np.subtract(found, expected)).max() / max(np.abs(expected).max(), 1)
    return float(np.nan_to_num(error, nan=np.inf))


@cache
def cuda_runtime():
    """The system's, or that of NVIDIA's pip package or of the toolkit. Later libraries see its functions."""
    packages = find_spec("nvidia")
    folders = [
        Path(folder, "cu13/lib") for folder in (packages.submodule_search_locations if packages else ())
    ]
    for folder in ("", *folders, "/usr/local/cuda/lib64"):
        with suppress(OSError):
            return ctypes.CDLL(str(Path(folder, "libcudart.so.13")), ctypes.RTLD_GLOBAL)
    sys.exit("CUDA 13's runtime, libcudart.so.13, is not installed.")


def memory_mb():
    """How much of the GPU's memory all processes use, and how much it has."""
    cuda, free, total = cuda_runtime(), ctypes.c_size_t(), ctypes.c_size_t()
    cuda.cudaGetErrorString.restype = ctypes.c_char_p
    if status := cuda.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)):
        sys.exit(f"There is no GPU to use: {cuda.cudaGetErrorString(status).decode()}.")
    return (total.value - free.value) / 1e6, total.value / 1e6


def main():
    for package in ("onnxruntime-gpu", "onnxruntime", "nvidia-cudnn-cu13", "torch"):
        with suppress(metadata.PackageNotFoundError):
            print(f"- {package} {metadata.version(package)}")
    print(f"- {len(os.sched_getaffinity(0))} CPU cores")
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        print("-", subprocess.run(query, capture_output=True, text=True).stdout.strip())
    if DEVICE != "cpu":
        print("- {:,.0f} of {:,.0f} MB of GPU memory in use".format(*memory_mb()))


if __name__ == "__main__":
    main()
