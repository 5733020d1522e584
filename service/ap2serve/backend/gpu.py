"""What all the models on one GPU share: the one thread that uses it, and one arena of memory with a limit."""

import ctypes
import os
import re
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from onnx import parser

from ap2serve.errors import DeviceError, GpuLostError, GpuMemoryError

CUDA_PROVIDER = "CUDAExecutionProvider"
DEFAULT_SHARE = 0.8  # of the GPU's memory; the rest is for CUDA itself, cuDNN and cuBLAS

# A convolution, because cuDNN is loaded only when one runs.
_PROBE = """
    <ir_version: 9, opset_import: ["" : 20]>
    probe (float[1, 1, 3, 3] x, int64[1] count) => (float[1, 1, 1, N] copies) {
        y = Conv (x, x)
        copies = Expand (y, count)
    }
"""
# The words of onnxruntime's arena at its limit and with a full GPU, of CUDA, and of cuBLAS and cuDNN.
_AT_THE_LIMIT = "is smaller than requested bytes"
_OUT_OF_MEMORY = re.compile(f"{_AT_THE_LIMIT}|Failed to allocate memory|out of memory|_ALLOC(ATION)?_FAILED")
_CAPTURE_ERRORS = range(900, 909)  # of cudaError_t; they spoil one capture, and nothing else
_GROW_AS_REQUESTED = 1  # the default doubles, and so reaches the limit with memory that nothing needs

Result = TypeVar("Result")

_started: dict[int, "Gpu"] = {}
_starting = threading.Lock()


def start_gpu(onnxruntime: ModuleType, index: int, limit: int | None, processes: int) -> None:
    """Raises if a convolution cannot run there. The first call that succeeds sets the process's limit."""
    with _starting:
        if index not in _started:
            total = _total_memory(_cuda_runtime(onnxruntime), index)
            _started[index] = Gpu(onnxruntime, index, (limit or int(DEFAULT_SHARE * total)) // processes)


def gpu_at(index: int) -> "Gpu":
    return _started[index]


class Gpu:
    """Sessions are opened, run and freed on one thread.

    Any other thread's call to CUDA could spoil a capture. And as no two runs overlap, each can use all of the
    memory that the weights leave.
    """

    def __init__(self, onnxruntime: ModuleType, index: int, limit: int) -> None:
        self.index, self.limit = index, limit
        self.holds_captures = False  # a capture goes on using memory that the arena counts as free
        # The default search, EXHAUSTIVE, is reported to take hundreds of milliseconds for each new shape.
        self.provider_settings = {"device_id": str(index), "cudnn_conv_algo_search": "HEURISTIC"}
        self._onnxruntime = onnxruntime
        # Not an executor, whose `submit` could deadlock when the garbage collector calls it.
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"ap2-cuda:{index}", daemon=True)
        self._thread.start()
        try:
            self._call(self._start)
        except BaseException:
            self._jobs.put(None)
            raise

    def sharing_memory(self, options: Any) -> Any:
        """The session options, changed to use the shared arena."""
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.enable_mem_pattern = False  # it would take a further block at each shape's second run
        if self.holds_captures:  # or a replay could overwrite these weights
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        return options

    def keep(self, open_runner: Callable[[], Any]) -> "KeptRunner":
        """Opens a runner on the GPU's thread. It is freed there too, once the result is."""
        held: list[Any] = []

        def open_within_limit() -> None:
            runner = open_runner()
            if self.holds_captures and self._is_overdrawn():
                raise MemoryError("out of memory")
            held.append(runner)

        self.call(open_within_limit)
        kept = KeptRunner(self, held)
        weakref.finalize(kept, self._jobs.put, held.clear).atexit = False
        return kept

    def call(self, action: Callable[[], Result]) -> Result:
        return self._call(partial(self._within_memory, action))

    def _within_memory(self, action: Callable[[], Result]) -> Result:
        for last in (self.holds_captures, True):
            try:
                return action()
            except Exception as error:  # onnxruntime's errors differ only in their words
                self._raise_if_lost()
                if not _OUT_OF_MEMORY.search(str(error)):
                    raise
                traceback.clear_frames(error.__traceback__)
            if last:
                break
            self._probe(shrink=True)  # the arena may have room enough, in pieces that are too small
        raise GpuMemoryError(
            f"cuda:{self.index} is out of memory; the models may use {self.limit / 1e6:,.0f} MB of it. Send fewer "
            "images or samples at a time, serve fewer models, or raise AP2_GPU_MEMORY_MB."
        )

    def _raise_if_lost(self) -> None:
        """After an illegal address and its kind, every call to CUDA fails until the process ends."""
        cuda = _cuda_runtime(self._onnxruntime)
        if (status := cuda.cudaDeviceSynchronize()) and status not in _CAPTURE_ERRORS:
            cause = cuda.cudaGetErrorString(status).decode()
            raise GpuLostError(f"cuda:{self.index} failed ({cause}). Only a new process can use it again.")

    def _call(self, action: Callable[[], Result]) -> Result:
        if not self._thread.is_alive():
            raise DeviceError("A forked process cannot use its parent's GPU. Start processes with `spawn`.")
        future: Future[Result] = Future()
        self._jobs.put(partial(_settle, future, action))
        try:
            return future.result()
        finally:
            del future  # an error would make a cycle through this frame

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job

    def _start(self) -> None:
        ort = self._onnxruntime
        ort.set_default_logger_severity(3)  # errors only; it warns of every `device_id` that it is given
        memory = ort.OrtMemoryInfo(
            "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, self.index, ort.OrtMemType.DEFAULT
        )
        arena = ort.OrtArenaCfg({"max_mem": self.limit, "arena_extend_strategy": _GROW_AS_REQUESTED})
        ort.create_and_register_allocator_v2(CUDA_PROVIDER, memory, self.provider_settings, arena)
        options = self.sharing_memory(ort.SessionOptions())
        options.intra_op_num_threads, options.log_severity_level = 1, 4  # its failure is reported in one line
        providers = [(CUDA_PROVIDER, self.provider_settings)]
        graph = parser.parse_model(_PROBE).SerializeToString()
        self._session = ort.InferenceSession(graph, options, providers, enable_fallback=False)
        if CUDA_PROVIDER not in self._session.get_providers():
            raise DeviceError("onnxruntime took the CPU in its place")
        self._probe()

    def _is_overdrawn(self) -> bool:
        """Weights that are allocated apart can take the arena past its limit, which it then never applies."""
        try:
            self._probe(count=1 << 45)  # more than any GPU has
        except Exception as error:
            return _AT_THE_LIMIT not in str(error)
        return True

    def _probe(self, *, count: int = 1, shrink: bool = False) -> None:
        """With `shrink`, the arena then gives back the blocks that hold nothing."""
        options = self._onnxruntime.RunOptions()
        if shrink:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self.index}")
        self._session.run(
            None, {"x": np.ones((1, 1, 3, 3), np.float32), "count": np.array([count], np.int64)}, options
        )


class KeptRunner:
    """A runner that stays on the GPU's thread, for any thread to call."""

    def __init__(self, gpu: Gpu, held: list[Any]) -> None:
        self._gpu, self._held = gpu, held

    def run(self, output_names: list[str], feeds: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        outputs: list[NDArray[Any]] = self._gpu.call(lambda: self._held[0].run(output_names, feeds))
        return outputs


def _settle(future: Future[Result], action: Callable[[], Result]) -> None:
    try:
        future.set_result(action())
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # or they would take a session to another thread
        future.set_exception(error)
        del future, action  # the error holds this frame too


def _cuda_runtime(onnxruntime: ModuleType) -> ctypes.CDLL:
    major = onnxruntime.cuda_version.partition(".")[0]
    cuda = ctypes.CDLL(f"cudart64_{major}.dll" if os.name == "nt" else f"libcudart.so.{major}")
    cuda.cudaGetErrorString.restype = ctypes.c_char_p
    return cuda


def _total_memory(cuda: ctypes.CDLL, index: int) -> int:
    def check(status: int) -> None:
        if status:
            raise DeviceError(cuda.cudaGetErrorString(status).decode())

    count, free, total = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_size_t()
    check(cuda.cudaGetDeviceCount(ctypes.byref(count)))
    if index >= count.value:
        raise DeviceError(f"there is no cuda:{index}; the last GPU is cuda:{count.value - 1}")
    check(cuda.cudaSetDevice(index))
    check(cuda.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)))
    return total.value
