"""The default steps, the check at load with nothing patched out, and what is left when a step fails.

The graph here has only our own op, whose kernel does compute on the stand-ins.
"""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto

from ap2serve import Predictor
from ap2serve.backend import gpu_setups, native
from ap2serve.backend.gpu import KeptRunner
from ap2serve.backend.replay import Replay
from ap2serve.backend.sessions import Session
from ap2serve.errors import DeviceError
from tests.cuda_stand_in.serving import own_gpu, unchecked
from tests.cuda_stand_in.stand_in import configured, recording
from tests.serve.backend.graphs import Network, moment_network


@pytest.fixture
def gpu():
    with own_gpu() as device, configured(compute=True):
        yield device


def masking():
    net = Network()
    x, keys = net.input("x", ["samples", 8, 2, 2]), net.input("keys", ["samples"], TensorProto.INT64)
    return net.model(net.custom("SampleDropout", x, keys, rate=0.5, site=0), axis="samples")


def broken(*_):
    raise RuntimeError("broken on purpose")


@pytest.mark.parametrize(("asked", "added"), [("", ()), ("graphs", ("graphs",)), ("tf32", ("tf32",))])
def test_padded_batches_give_the_numbers_of_the_cpu(gpu, cpu, monkeypatch, caplog, asked, added):
    monkeypatch.setenv("AP2_GPU_STEPS", asked)
    session, portable = Session(masking(), gpu), Session(masking(), cpu, native=False)
    assert (session.kernels, session.steps, caplog.text) == ("cuda", ("kernels", "buckets", *added), "")
    generator = np.random.default_rng(0)
    for size in (1, 3, 3, 4, 129, 300):
        feeds = {
            "x": generator.normal(size=(size, 8, 2, 2)).astype("f"),
            "keys": generator.integers(2**63, size=size),
        }
        with recording() as calls:
            assert_allclose(session.run(feeds), portable.run(feeds), rtol=1e-6)
        assert bool(calls.of("replay")) == (asked == "graphs")


@pytest.mark.parametrize(
    ("part", "left"),
    [("Replay", ("kernels", "buckets", "tf32")), ("Buckets", ("kernels", "tf32"))],
)
def test_a_step_that_fails_drops_only_itself(gpu, monkeypatch, caplog, part, left):
    monkeypatch.setenv("AP2_GPU_STEPS", "graphs,tf32")
    monkeypatch.setattr(gpu_setups, part, broken)
    assert Session(masking(), gpu).steps == left
    assert "without the step `graphs`" in caplog.text and "broken on purpose" in caplog.text


def test_kernels_that_fail_leave_the_other_steps(gpu, monkeypatch, caplog):
    monkeypatch.setenv("AP2_GPU_STEPS", "graphs")
    model = masking()
    next(a for a in model.graph.node[0].attribute if a.name == "rate").f = 1.0  # which the kernel refuses
    with unchecked():
        session = Session(model, gpu)
    assert (session.kernels, session.steps) == ("onnx-functions", ("buckets", "graphs"))
    assert "without the step `kernels`, so ap2 launches" in caplog.text


def test_a_replay_with_frozen_masks_is_caught(gpu, monkeypatch, caplog):
    class Frozen(Replay):
        def run(self, names, feeds):
            first = vars(self).setdefault(f"keys of {len(feeds['keys'])}", feeds["keys"])
            return super().run(names, feeds | {"keys": first})

    monkeypatch.setenv("AP2_GPU_STEPS", "graphs")
    monkeypatch.setattr(gpu_setups, "Replay", Frozen)
    for max_rows in (128, 1024):
        assert Session(masking(), gpu, max_rows=max_rows).steps == ("kernels", "buckets")
    assert "differs from that of the portable graph" in caplog.text


@pytest.mark.parametrize(
    ("asked", "error", "passes"), [("", 9e-3, False), ("tf32", 9e-3, True), ("tf32", 0.1, False)]
)
def test_only_tf32_may_be_as_far_off_as_tf32(gpu, monkeypatch, asked, error, passes):
    run = KeptRunner.run
    monkeypatch.setenv("AP2_GPU_STEPS", asked)
    monkeypatch.setattr(KeptRunner, "run", lambda *given: [output * (1 + error) for output in run(*given)])
    if passes:
        assert Session(masking(), gpu).steps == ("kernels", "buckets", "tf32")
    else:
        with pytest.raises(DeviceError, match="differs"):
            Session(masking(), gpu)


@pytest.mark.parametrize("asked", ["", "tf32"])
def test_tf32_reaches_cublas_only_when_asked_for(gpu, monkeypatch, asked):
    monkeypatch.setenv("AP2_GPU_STEPS", asked)
    net = Network()
    x = net.input("x", ["N", 1, 4, 4])
    model = net.model(net.plain("MatMul", x, net.constant(np.ones((4, 4), "f"))))
    with unchecked(), recording() as calls:
        Session(model, gpu)
    tf32_mode = 3
    assert (tf32_mode in {call.amount for call in calls.of("setting", "cublas-math-mode")}) == bool(asked)


def test_plans_come_from_the_quick_heuristic(gpu):
    with unchecked(), recording() as calls:
        Session(moment_network(4), gpu, max_rows=1)
    mode_a = 3  # the default, mode B, is slower
    assert {call.amount for call in calls.of("setting", "cudnn-heuristic-mode")} == {mode_a}


def test_installing_built_the_real_kernels_with_the_nvcc_that_it_fetched():
    """They cannot run here, but they load and register."""
    path = Path(native.__file__).with_name("_cuda.abi3.so")
    assert b"sm_90" in path.read_bytes()
    onnxruntime.SessionOptions().register_custom_ops_library(str(path))


def test_missing_kernels_are_logged_with_their_cost(gpu, monkeypatch, caplog, tmp_path):
    shutil.copy(native.FOLDER / "_cpu.abi3.so", tmp_path)
    monkeypatch.setattr(native, "FOLDER", tmp_path)
    with unchecked():
        session = Session(masking(), gpu)
    assert (session.kernels, session.steps) == ("onnx-functions", ("buckets",))
    assert "were not built" in caplog.text and "times as many kernels" in caplog.text


def test_a_model_is_refused_on_a_gpu_that_gives_wrong_numbers():
    with pytest.raises(DeviceError, match=r"differs from that of the portable graph.*--device cpu"):
        Predictor.load(device="cuda", threads=1)
