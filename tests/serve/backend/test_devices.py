import os
import sys

import onnxruntime
import pytest

from ap2serve.backend import devices
from ap2serve.backend.devices import choose_device, usable_cores
from ap2serve.errors import DeviceError
from tests.serve.backend.conftest import best_device

without_gpu = pytest.mark.skipif(best_device().name == "cuda", reason="this machine has a GPU")


def test_telemetry_is_off_before_onnxruntime_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(devices, "import_module", lambda name: os.environ.get("ORT_DISABLE_TELEMETRY"))
    assert devices.import_onnxruntime() == "1"


@without_gpu
def test_auto_says_why_it_took_the_cpu():
    device = choose_device("auto")
    assert (device.name, device.provider) == ("cpu", "CPUExecutionProvider")
    assert "CUDA" in device.reason


@without_gpu
def test_cuda_never_falls_back():
    with pytest.raises(DeviceError, match="--device cpu"):
        choose_device("cuda")


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_load_is_noticed(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [devices.CUDA_PROVIDER])
    with pytest.raises(DeviceError, match="nvidia-smi"):
        choose_device("cuda")
    assert choose_device("auto").name == "cpu"


@pytest.mark.parametrize(("arguments", "cause"), [(["tpu"], "auto, cpu, cuda"), (["cpu", 0], "at least 1")])
def test_bad_requests(arguments, cause):
    with pytest.raises(DeviceError, match=cause):
        choose_device(*arguments)


@pytest.mark.parametrize("given", ["4GB", "0", "-1", "nan", "inf"])
def test_a_memory_limit_must_be_a_number_of_megabytes(monkeypatch, given):
    monkeypatch.setenv("AP2_GPU_MEMORY_MB", given)
    with pytest.raises(DeviceError, match=f"AP2_GPU_MEMORY_MB.*{given}"):
        choose_device("auto")


def test_without_onnxruntime_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(DeviceError, match=r"pip install '\.\[cpu\]'"):
        choose_device()


def test_with_both_onnxruntimes_the_error_says_what_to_remove(monkeypatch, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.30.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeviceError, match="pip uninstall -y onnxruntime onnxruntime-gpu"):
        choose_device()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "9900000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_threads_follow_the_quota(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected
