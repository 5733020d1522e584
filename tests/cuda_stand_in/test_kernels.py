"""Our CUDA kernels' own code, run through the real provider, against the CPU kernels' references.

Every test in tests/serve/backend/test_*_ops.py that takes the fixture `run` is repeated here.
"""

from importlib import import_module
from inspect import signature
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from ap2serve.backend.native import cuda_library
from tests.cuda_stand_in.stand_in import configured, recording
from tests.serve.backend.graphs import one_op

for path in sorted(Path(__file__).parents[1].glob("serve/backend/test_*_ops.py")):
    for name, test in vars(import_module(f"tests.serve.backend.{path.stem}")).items():
        if name.startswith("test_") and "run" in signature(test).parameters:
            globals()[name] = test


def on_the_provider(model):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(cuda_library().path))
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CUDAExecutionProvider"], enable_fallback=False
    )


@pytest.fixture(params=["forwards", "backwards"])
def run(request):
    def run_op(op, *arrays, **attributes):
        model, feeds = one_op(op, arrays, **attributes)
        session = on_the_provider(model)
        with configured(compute=True, reverse=request.param == "backwards"), recording() as calls:
            outputs = session.run(None, feeds)
        assert calls.launches == calls.ours != []
        return outputs if len(outputs) > 1 else outputs[0]

    return run_op


def test_the_kernels_run_on_the_stream_of_the_provider():
    model, feeds = one_op("FirstDropout", [np.ones(9, "f")], rate=0.5)
    session = on_the_provider(model)
    with recording() as calls:
        session.run(None, feeds)
    (launch,) = calls.launches
    assert launch.stream != 0
    assert launch.stream in {call.stream for call in calls.of("synchronise")}


@pytest.mark.parametrize(
    ("shape", "taps", "changes", "cause"),
    [
        ((1, 2, 65, 64), (2, 1, 3, 3), {}, "4096 pixels"),
        ((1, 2, 2, 5), (2, 1, 3, 3), {"pad": 0}, "smaller than the window"),
        ((1, 2, 5, 5), (2, 1, 1, 3), {}, "shapes"),
        ((1, 2, 5, 5), (2, 1, 3, 3), {"stride": -1}, "stride"),
    ],
)
def test_the_plane_kernels_refuse_what_they_would_read_out_of_bounds(run, shape, taps, changes, cause):
    attributes = {"rate": 0.1, "channels": 2, "stride": 1, "pad": 1} | changes
    with pytest.raises(Exception, match=cause):
        run("PlaneFirstDropout", np.ones(shape, "f"), np.ones(taps, "f"), **attributes)
