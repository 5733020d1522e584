"""The GPU path. Its logic is tested on the CPU provider; the tests that take `gpu` need a real one."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ap2serve.backend import engine, forms
from ap2serve.backend.buckets import Buckets
from ap2serve.backend.devices import CPU_PROVIDER, Device
from ap2serve.backend.native import cuda_library
from ap2serve.backend.sessions import Session
from ap2serve.errors import DeviceError
from tests.serve.backend.graphs import moment_network, sampling_network

STAND_IN = Device("cuda", CPU_PROVIDER, 1, "the CPU provider stands in for a GPU")


def sampling_feeds(images, samples, seed):
    generator = np.random.default_rng(seed)
    return {
        "features": generator.normal(size=(images, 16, 7, 5)).astype("f"),
        "rows": generator.integers(images, size=samples),
        "keys": generator.integers(2**63, size=samples),
    }


@pytest.mark.skipif(not shutil.which("nvcc") or os.environ.get("AP2_BUILD_CUDA") == "0", reason="needs nvcc")
def test_with_nvcc_the_cuda_library_is_built_and_registers(cpu):
    library = cuda_library()
    assert library is not None, "run `pip install -e .` again, with nvcc on PATH"
    assert library.kernels == "cuda"
    engine.session_options(cpu, library)


def test_buckets_give_each_caller_its_own_rows_and_masks(cpu):
    model = sampling_network(16)
    plain = Session(model, cpu, native=False)
    buckets = Buckets(engine.open_session(model, cpu, engine.session_options(cpu)), "cpu")
    sizes = [(1, 1), (3, 5), (4, 8), (3, 5), (3, 7), (1, 33)] * 3
    feeds = [sampling_feeds(*size, seed) for seed, size in enumerate(sizes)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda one: buckets.run(plain.output_names, one), feeds))
    for one, result in zip(feeds, results, strict=True):
        assert_allclose(result, plain.run(one), rtol=1e-5, atol=1e-5)


def test_the_default_on_a_gpu_is_the_functions(monkeypatch):
    monkeypatch.delenv("AP2_GPU_STEPS", raising=False)
    session = Session(moment_network(16), STAND_IN)
    assert (session.kernels, session.layout) == ("onnx-functions", "plain")


def test_a_gpu_that_gives_wrong_numbers_is_refused(monkeypatch):
    monkeypatch.delenv("AP2_GPU_STEPS", raising=False)
    skewed = moment_network(16)
    next(node for node in skewed.graph.node if node.op_type == "FirstDropout").attribute[0].f = 0.21
    monkeypatch.setattr(forms, "open_session", lambda _, *rest: engine.open_session(skewed, *rest))
    with pytest.raises(DeviceError, match=r"differs from that of the portable graph.*--device cpu"):
        Session(moment_network(16), STAND_IN)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_replay_with_frozen_masks_is_caught_at_load(monkeypatch, caplog, frozen):
    class OnTheCpu(Buckets):
        def __init__(self, session, _):
            super().__init__(session, "cpu")
            self.first_keys = {}

        def run(self, names, feeds):
            first = self.first_keys.setdefault(len(feeds["keys"]), feeds["keys"])
            return super().run(names, {**feeds, "keys": first} if frozen else feeds)

    monkeypatch.setenv("AP2_GPU_STEPS", "graphs")
    monkeypatch.setattr(forms, "Buckets", OnTheCpu)
    assert Session(sampling_network(16), STAND_IN).layout == ("plain" if frozen else "bucketed")
    assert ("falls back" in caplog.text) == frozen


def test_an_unknown_step_is_refused(monkeypatch):
    monkeypatch.setenv("AP2_GPU_STEPS", "Kernels, turbo")
    with pytest.raises(DeviceError, match="no step 'turbo'"):
        Session(moment_network(16), STAND_IN)


@pytest.mark.parametrize("steps", ["", "kernels", "buckets", "graphs", "kernels,graphs"])
def test_each_step_agrees_with_the_cpu(gpu, cpu, monkeypatch, caplog, steps):
    monkeypatch.setenv("AP2_GPU_STEPS", steps)
    images = [{"image": np.random.default_rng(n).normal(size=(n, 3, 13, 11)).astype("f")} for n in (3, 4, 65)]
    samples = [sampling_feeds(3, 7, seed) for seed in range(5)]  # one bucket, so these are replays
    for model, feeds in ((moment_network(16), images), (sampling_network(16), samples)):
        session, portable = Session(model, gpu), Session(model, cpu, native=False)
        for one in feeds:
            for got, expected in zip(session.run(one), portable.run(one), strict=True):
                assert_allclose(got, expected, rtol=1e-3, atol=1e-4)
    assert "falls back" not in caplog.text


@pytest.mark.parametrize("build", [moment_network, sampling_network])
@pytest.mark.parametrize("native", [False, True])
def test_no_node_is_left_on_the_cpu(gpu, build, native):
    options = engine.session_options(gpu, cuda_library() if native else None)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for axis in ("N", "samples"):  # with sizes fixed, the arithmetic on shapes folds away
        options.add_free_dimension_override_by_name(axis, 2)
    model = build(16)
    outputs = engine.open_session(model, gpu, options).run(None, forms.made_up_feeds(model, 2))
    assert np.isfinite(outputs[0]).all()
