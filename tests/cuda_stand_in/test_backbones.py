"""A ResNet with a posterior and a DINOv2 with a noisy head, in float32 and float16. `make` exports them first."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from onnx import TensorProto

from ap2serve.backend.gpu import KeptRunner
from ap2serve.backend.load_check import made_up_feeds
from ap2serve.backend.native import cuda_library
from ap2serve.backend.ort import open_session, session_options
from ap2serve.backend.sessions import Session
from ap2serve.errors import DeviceError
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from benchmarks.speed import bundles
from benchmarks.speed.gpu import passes
from tests.cuda_stand_in.serving import unchecked
from tests.cuda_stand_in.stand_in import recording

FOLDER = Path(__file__).parents[2] / "build/tiny-backbones"


@pytest.fixture(
    scope="module", params=[f"{n}/{p}" for n in ("resnet", "dinov2") for p in ("float32", "float16")]
)
def bundle(request):
    return open_bundle(FOLDER / request.param / "1")


@pytest.mark.parametrize("graph", ["ap1", "ap2", "mc-stem", "mc"])
def test_no_node_falls_back_to_the_cpu(gpu, bundle, graph):
    model, options = bundle.graph(graph), session_options(gpu, cuda_library())
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    open_session(model, gpu, options)
    with unchecked():
        session = Session(model, gpu, max_rows=1)
    with recording() as calls:
        session.run(made_up_feeds(model, 1))
    assert session.kernels == "cuda"
    assert len(calls.of("copy", "to-device")) <= len(session.input_names)
    assert len(calls.transfers) - len(calls.of("copy", "to-device")) == len(session.output_names)


def test_the_bundles_are_what_their_names_say(bundle):
    name, precision = bundle.path.parts[-3:-1]
    assert (bundle.manifest.noise == "posterior") == (name == "resnet")
    kinds = {
        tensor.data_type for tensor in bundle.outline("mc-stem").graph.initializer if tensor.external_data
    }
    assert kinds == {TensorProto.FLOAT16 if precision == "float16" else TensorProto.FLOAT}


def test_an_overflow_on_the_gpu_is_refused_at_load(gpu, monkeypatch):
    def overflowing(self, names, feeds):
        return [np.full_like(output, np.inf) for output in run(self, names, feeds)]

    run = KeptRunner.run
    monkeypatch.setattr(KeptRunner, "run", overflowing)
    with pytest.raises(DeviceError, match="cannot run on the GPU"):
        Runtime(open_bundle(FOLDER / "resnet/float16/1"), gpu)


def test_the_report_compares_the_precisions(monkeypatch):
    monkeypatch.setattr(bundles, "FOLDER", FOLDER)
    with unchecked():
        result = CliRunner().invoke(
            passes.main, ["backbone", "dinov2", "--batch", "2"], catch_exceptions=False
        )
    assert "| float16 | 2 |" in result.output and "of ap1 in float32" in result.output
