import os
from functools import cache

import onnxruntime
import pytest

from ap2serve.backend.devices import choose_device
from ap2serve.backend.native import cpu_library
from ap2serve.backend.sessions import Session
from ap2serve.errors import DeviceError
from tests.serve.backend.graphs import one_op


@pytest.fixture(autouse=True)
def no_arena_under_asan(monkeypatch):
    """Inside onnxruntime's arena, the address sanitizer cannot see where a tensor ends."""
    if "asan" not in os.environ.get("LD_PRELOAD", ""):
        return
    original = onnxruntime.SessionOptions.__init__

    def without_arena(options):
        original(options)
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False

    monkeypatch.setattr(onnxruntime.SessionOptions, "__init__", without_arena)


@cache
def best_device():
    return choose_device("auto", threads=2)


@pytest.fixture
def cpu():
    return choose_device("cpu", threads=2)


@pytest.fixture
def gpu():
    if best_device().name != "cuda":
        pytest.skip("needs a GPU")
    return best_device()


@pytest.fixture
def library(monkeypatch):
    """Fails rather than skips, so that a broken build cannot pass on the ONNX functions."""
    monkeypatch.delenv("AP2_KERNELS", raising=False)
    found = cpu_library()
    assert found is not None, "the kernels are not built: run `pip install -e .` with a C++ compiler"
    return found


@pytest.fixture(params=["onnx-functions", "portable", "avx2", "avx512", "gpu-functions", "gpu-kernels"])
def implementation(request, monkeypatch, cpu, library):
    """A device, and the name of the kernels that its sessions must report."""
    if request.param.startswith("gpu"):
        native = request.param == "gpu-kernels"
        monkeypatch.setenv("AP2_GPU_STEPS", "no-buckets" if native else "no-buckets,no-kernels")
        return request.getfixturevalue("gpu"), "cuda" if native else "onnx-functions"
    monkeypatch.setenv("AP2_KERNELS", request.param)
    try:
        cpu_library()
    except DeviceError:
        pytest.skip(f"this CPU has no {request.param}")
    return cpu, request.param


@pytest.fixture
def run(implementation):
    device, kernels = implementation

    def run_op(op, *arrays, **attributes):
        model, feeds = one_op(op, arrays, **attributes)
        session = Session(model, device)
        assert session.kernels == kernels
        outputs = session.run(feeds)
        return outputs if len(outputs) > 1 else outputs[0]

    return run_op
