"""Choosing where graphs run, and with how many threads."""

import math
import os
import re
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Literal

from ap2serve.backend.gpu import CUDA_PROVIDER, start_gpu
from ap2serve.errors import DeviceError, install_command

DEVICE_NAMES = ("auto", "cpu", "cuda", "cuda:N")
CPU_PROVIDER = "CPUExecutionProvider"
CPU_BATCH_SIZE = 32
GPU_BATCH_SIZE = 128  # the eighth power of two, and cuDNN's plans are kept for eight shapes

_INSTALL = f"{install_command('cpu')}, with gpu in place of cpu for an NVIDIA GPU"
_NO_CODE_FOR_THIS_GPU = (
    "this build of onnxruntime-gpu has no code for this kind of GPU, as PyPI's has none for B200 and B300; "
    "build onnxruntime for it"
)


@dataclass(frozen=True)
class Device:
    name: Literal["cpu", "cuda"]
    provider: str
    threads: int
    reason: str  # why this device, in words for a log line
    index: int = 0  # which GPU
    spins: bool = True  # whether threads spin, rather than sleep, between the nodes of a run

    @property
    def batch_size(self) -> int:
        """How many images to run at once, unless the user says."""
        return GPU_BATCH_SIZE if self.name == "cuda" else CPU_BATCH_SIZE


def parse_device(requested: str) -> tuple[str, int]:
    """auto, cpu or cuda, and the number of the GPU. Letter case does not matter."""
    found = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,3}))?", str(requested).lower())
    if found is None:
        raise DeviceError(
            f"There is no device {requested!r}. Choose auto, cpu, cuda, or a GPU such as cuda:1."
        )
    return found[0].partition(":")[0], int(found[1] or 0)


def choose_device(
    requested: str = "auto",
    threads: int | None = None,
    *,
    gpu_memory_mb: float | None = None,
    processes: int = 1,
) -> Device:
    """`auto` takes CUDA where it works. `cuda` never falls back to the CPU.

    The limit on a GPU's memory is divided among the `processes` that use it.
    """
    requested, index = parse_device(requested)
    if threads is not None and threads < 1:
        raise DeviceError(f"The number of threads must be at least 1, not {threads}.")
    onnxruntime = import_onnxruntime()
    threads = threads or usable_cores()
    if requested == "cpu":
        return Device("cpu", CPU_PROVIDER, threads, "it was asked for")
    obstacle = _cuda_obstacle(onnxruntime, index, _memory_limit(gpu_memory_mb), processes)
    if obstacle is None:
        reason = "it was asked for" if requested == "cuda" else "the CUDA provider started"
        return Device("cuda", CUDA_PROVIDER, threads, reason, index)
    if requested == "cuda":
        raise DeviceError(f"CUDA was asked for, but {obstacle}. To run without a GPU, use --device cpu.")
    return Device("cpu", CPU_PROVIDER, threads, obstacle)


def import_onnxruntime() -> ModuleType:
    """The `onnxruntime` module, or an error that says how to get exactly one."""
    if _installed("onnxruntime-gpu") and _installed("onnxruntime"):
        raise DeviceError(
            "onnxruntime and onnxruntime-gpu are both installed, and they overwrite each other. "
            f"Run `pip uninstall -y onnxruntime onnxruntime-gpu`, then {_INSTALL}."
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports each model's use to Microsoft
    try:
        return import_module("onnxruntime")
    except ImportError as error:
        raise DeviceError(f"onnxruntime cannot be imported ({error}). Run {_INSTALL}.") from error


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores this process may use. onnxruntime's own default counts the host's, whatever the quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        try:
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):  # no such file, or the quota is "max"
            continue
        if quota > 0:
            # Rounded down: a pool that overruns its quota is stopped for the rest of the period.
            return max(1, min(cores, math.floor(quota / period)))
    return cores


def _installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


def _memory_limit(megabytes: float | None) -> int | None:
    given = megabytes or os.environ.get("AP2_GPU_MEMORY_MB")
    if not given:
        return None
    with suppress(ValueError):
        if 1 <= float(given) <= 1e9:
            return int(float(given) * 1e6)
    raise DeviceError(f"AP2_GPU_MEMORY_MB must be a number of megabytes, such as 4000, and not {given!r}.")


def _cuda_obstacle(onnxruntime: ModuleType, index: int, limit: int | None, processes: int) -> str | None:
    """Why CUDA cannot be used. Only a run can tell: the provider is listed even where it cannot load."""
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return (
            "this onnxruntime has no CUDA provider (for a GPU, run `pip uninstall -y onnxruntime`, "
            f"then {install_command('gpu')})"
        )
    with redirect_stdout(sys.stderr):  # it prints its complaints, and a command's results go there
        onnxruntime.preload_dlls()
    try:
        start_gpu(onnxruntime, index, limit, processes)
    except Exception as error:  # onnxruntime's errors share no narrower base
        advice = "it needs an NVIDIA GPU and driver, CUDA 13 and cuDNN 9; check `nvidia-smi`"
        if "no kernel image" in str(error):
            advice = _NO_CODE_FOR_THIS_GPU
        return f"the CUDA provider failed to start ({advice}): {str(error).strip().rstrip('.')}"
    return None
