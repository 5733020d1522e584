"""The pretend GPU, as tests see it: its settings, and the log of what the CUDA provider asked of it.

    with recording() as calls:
        session.run(feeds)
    assert not calls.plans and not calls.allocations

The provider's own kernels compute nothing on it, so the numbers of a whole model mean nothing.
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ap2serve.backend import native

FOLDER = Path(sys.prefix, "stand-in")  # `make test-cuda-stand-in` builds it

_library = ctypes.CDLL(str(FOLDER / "libstand_in.so"))
_library.take_log.restype = ctypes.c_char_p
_library.memory_in_use.restype = ctypes.c_size_t


class _Settings(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("devices", "memory", "compute", "reverse", "capture_ms", "error")
    )


_settings = _Settings.in_dll(_library, "settings")


class Call(NamedTuple):
    kind: str  # launch, copy, fill, allocate, free, synchronise, plan, capture, replay or setting
    name: str  # those of our own kernels begin with "ap2:"
    amount: int  # bytes, the threads of one of our kernels, or a setting's value
    stream: int
    device: int
    thread: int  # as `threading.get_native_id` gives it


class Calls(list):
    def of(self, kind, *names):
        return Calls(call for call in self if call.kind == kind and (not names or call.name in names))

    @property
    def launches(self):
        """Whatever the GPU has to start: kernels, cuDNN's and cuBLAS's calls, fills, and copies within it."""
        return Calls(call for call in self if call.kind in ("launch", "fill") or call.name == "on-device")

    @property
    def ours(self):
        return Calls(call for call in self if call.name.startswith("ap2:"))

    @property
    def transfers(self):
        return self.of("copy", "to-device", "to-host", "inferred")

    @property
    def allocations(self):
        """Named device, pinned or refused."""
        return self.of("allocate")

    @property
    def plans(self):
        return self.of("plan")

    @property
    def captures(self):
        return self.of("capture", "begin")

    @property
    def intrusions(self):
        """What other threads did while one was capturing. On a GPU that can spoil the capture."""
        found, capturing = Calls(), set()
        for call in self:
            if capturing - {call.thread}:
                found.append(call)
            if call.kind == "capture":
                capturing ^= {call.thread}
        return found


@contextmanager
def recording():
    """The calls that all threads make meanwhile. The list is filled on leaving; recordings do not nest."""
    _library.take_log()
    calls = Calls()
    try:
        yield calls
    finally:
        for kind, name, *numbers in map(str.split, _library.take_log().decode().splitlines()):
            calls.append(Call(kind, name, *map(int, numbers)))


@contextmanager
def configured(**changes):
    """Changes the pretend machine for a while.

    devices: how many GPUs there are; 1.
    memory: the bytes that they have between them; 80 GiB.
    compute: whether our own kernels run, which is slow; False.
    reverse: whether a block's threads take their turns from last to first; False.
    capture_ms: how long a capture is held open, to give other threads the chance to intrude; 0.
    error: the cudaError_t that the GPU's work ends in; 0.
    """
    before = {name: getattr(_settings, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(_settings, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(_settings, name, value)


def memory_in_use():
    """The bytes of device memory that are allocated now."""
    return _library.memory_in_use()


def use_emulated_kernels():
    """Makes ap2serve load the CUDA kernels as they were built for the CPU. A subprocess must call it too."""
    cpu_library = FOLDER / "_cpu.abi3.so"
    if not cpu_library.is_symlink():
        cpu_library.symlink_to(native.FOLDER / cpu_library.name)
    native.FOLDER = FOLDER


def without_cudnn():
    """The environment for a subprocess on a machine that lacks cuDNN."""
    return os.environ | {"LD_LIBRARY_PATH": str(FOLDER)}
