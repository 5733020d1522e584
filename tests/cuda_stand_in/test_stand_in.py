"""The stand-ins notice what the other tests rule out. Otherwise those could not fail."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import parser

from tests.cuda_stand_in.stand_in import configured, memory_in_use, recording

CONVOLUTION = "y = Conv (x, x)"


def session_of(body, **settings):
    text = f'<ir_version: 9, opset_import: ["" : 20]> g (float[N,1,H,W] x) => (float[?,?,?,?] y) {{ {body} }}'
    model, providers = parser.parse_model(text).SerializeToString(), [("CUDAExecutionProvider", settings)]
    return onnxruntime.InferenceSession(model, providers=providers, enable_fallback=False)


def calls_of(session, images, side=3):
    with recording() as calls:
        session.run(None, {"x": np.ones((images, 1, side, side), "f")})
    return calls


def test_a_new_shape_builds_a_plan():
    session = session_of(CONVOLUTION)
    first, again = calls_of(session, 1), calls_of(session, 1)
    assert first.plans and not again.plans
    assert len(again.launches) == 1
    assert calls_of(session, 2).plans


def test_a_node_that_is_left_on_the_cpu_shows_as_transfers():
    assert len(calls_of(session_of("a = Neg (x) y = Neg (a)"), 1).transfers) == 2
    assert len(calls_of(session_of("a = Neg (x) b = Celu (a) y = Neg (b)"), 1).transfers) == 4


def test_memory_runs_out():
    session = session_of("y = Neg (x)")
    with configured(memory=memory_in_use() + 2**21), pytest.raises(Exception, match="allocate"):
        calls_of(session, 1, side=1024)
    assert calls_of(session, 1, side=1024).of("allocate", "device")


def test_devices_are_told_apart():
    with pytest.raises(Exception, match="device"):
        session_of(CONVOLUTION, device_id=1)
    with configured(devices=2):
        assert {call.device for call in calls_of(session_of(CONVOLUTION, device_id=1), 1).launches} == {1}


def test_another_thread_intrudes_on_a_capture():
    session = session_of("y = Neg (x)", enable_cuda_graph=1)
    binding = session.io_binding()
    x, y = (onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((1, 1, 3, 3), "f"), "cuda") for _ in "xy")
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    with configured(capture_ms=500), recording() as calls, ThreadPoolExecutor(1) as pool:
        capturing = pool.submit(session.run_with_iobinding, binding)
        while not capturing.done():
            y.numpy()
    assert len(calls.captures) == 1
    assert calls.of("replay")
    assert calls.intrusions.transfers
