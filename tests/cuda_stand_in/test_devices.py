"""The probe, and the choice among several GPUs."""

import subprocess
import sys

import pytest

from ap2serve import Predictor
from ap2serve.backend.devices import choose_device
from ap2serve.errors import DeviceError
from tests.cuda_stand_in.serving import unchecked, unused_gpu
from tests.cuda_stand_in.stand_in import configured, recording, without_cudnn
from tests.serve.helpers import SAMPLES


def test_auto_takes_the_gpu():
    device = choose_device()
    assert (device.name, device.index, device.batch_size) == ("cuda", 0, 128)


def test_without_cudnn_auto_takes_the_cpu_and_cuda_is_refused():
    script = """if True:
        from ap2serve.backend.devices import choose_device
        print(choose_device("auto").name)
        choose_device("cuda")
    """
    done = subprocess.run([sys.executable, "-c", script], env=without_cudnn(), capture_output=True, text=True)
    assert done.stdout == "cpu\n"
    refusal = done.stderr.partition("DeviceError: CUDA was asked for")[2]
    assert "libcudnn" in refusal and "--device cpu" in refusal


@pytest.mark.parametrize("steps", ["", "graphs"])
def test_all_the_work_goes_to_the_gpu_that_was_named(monkeypatch, steps):
    monkeypatch.setenv("AP2_GPU_STEPS", steps)
    with unused_gpu() as name, unchecked(), recording() as calls:
        Predictor.load("mnist", device=name.upper(), threads=1).predict(SAMPLES[0], compare="ap1,mc-3")
    work = [*calls.launches, *calls.allocations, *calls.transfers, *calls.plans]
    assert calls.ours and {f"cuda:{call.device}" for call in work} == {name} != {"cuda:0"}


def test_a_forked_process_is_told_why_it_cannot_use_the_gpu():
    script = """if True:
        import multiprocessing
        from ap2serve.backend.devices import choose_device
        from ap2serve.backend.gpu import gpu_at
        choose_device("cuda")
        multiprocessing.get_context("fork").Process(target=gpu_at(0).call, args=[print]).start()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "Start processes with `spawn`" in done.stderr


def test_a_gpu_that_is_not_there_is_refused():
    with configured(devices=2), pytest.raises(DeviceError, match="no cuda:900; the last GPU is cuda:1"):
        choose_device("cuda:900")


def test_a_gpu_that_onnxruntime_has_no_code_for_is_told_so():
    with unused_gpu() as name, configured(error=209), pytest.raises(DeviceError, match="B200") as refusal:
        choose_device(name)
    assert "driver" not in str(refusal.value)


def test_a_fatal_error_is_told_from_others():
    script = """if True:
        from ap2serve.backend.devices import choose_device
        from ap2serve.backend.load_check import made_up_feeds
        from ap2serve.backend.sessions import Session
        from tests.cuda_stand_in.serving import unchecked
        from tests.cuda_stand_in.stand_in import configured
        from tests.serve.backend.graphs import moment_network
        with unchecked():
            session = Session(model := moment_network(16), choose_device("cuda"), native=False)
        try:
            session.run({"image": made_up_feeds(model, 2)["image"][:, :1]})
        except Exception as error:
            print(type(error).__name__)
        with configured(error=700):
            session.run(made_up_feeds(model, 2))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "InvalidArgument\n"
    assert "GpuLostError: cuda:0 failed (an illegal memory access" in done.stderr
