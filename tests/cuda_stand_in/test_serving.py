"""Whole zoo models on the CUDA provider: plans, allocations, reloads, the limit on memory, and /predict."""

import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fastapi.testclient import TestClient

from ap2serve.backend.sessions import Session
from ap2serve.errors import GpuMemoryError
from ap2serve.http.app import create_app
from ap2serve.inference.runtime import Runtime
from ap2serve.serving.settings import Settings
from ap2serve.tasks import open_bundle
from tests.cuda_stand_in.serving import own_gpu, unchecked, unused_gpu
from tests.cuda_stand_in.stand_in import configured, memory_in_use, recording
from tests.serve.backend.zoo import BUNDLES
from tests.serve.helpers import BUNDLE, SAMPLES, assert_error

each_version = pytest.mark.parametrize("version", BUNDLES.values(), ids=BUNDLES)


@pytest.fixture(autouse=True)
def no_checks_at_load():
    gc.collect()  # so that no earlier test's model is freed during this one
    with unchecked():
        yield


def blank(runtime, count):
    return np.zeros((count, *runtime.manifest.preprocessing.input_shape), "f")


def client_of(**settings):
    return TestClient(create_app(Settings(threads=1, reload_s=0, **settings)))


def post(client, images=1, **options):
    return client.post("/predict", files=[("file", ("a.png", SAMPLES[0]))] * images, params=options)


@each_version
def test_by_default_a_posted_image_goes_through_the_provider_and_our_kernels(version, caplog):
    with client_of(models=(version,)) as client:
        (model,) = client.get("/models").json()["models"]
        assert (model["device"], model["kernels"]) == ("cuda", "cuda")
        with recording() as calls:
            assert len(post(client).json()["predictions"]) == 1
    assert "WARNING" not in caplog.text
    image_bytes = 4 * np.prod(open_bundle(version).manifest.preprocessing.input_shape)
    assert image_bytes in {call.amount for call in calls.of("copy", "to-device")}
    assert calls.of("launch", "cudnnBackendExecute")
    assert any("Softmax" in call.name for call in calls.ours) and any(
        "Relu" in call.name for call in calls.ours
    )


def test_the_server_takes_128_images_in_one_pass(monkeypatch):
    monkeypatch.setattr("ap2serve.serving.decoding._TURN_S", 60)  # or a busy machine would split them
    with client_of() as client:
        with recording() as many:  # first, since later batches are also limited by how long earlier ones took
            post(client, 128).raise_for_status()
        with recording() as one:
            post(client).raise_for_status()
    assert len(many.ours) == len(one.ours)


@each_version
def test_once_loaded_no_batch_builds_a_plan_or_allocates(version):
    generator = np.random.default_rng(0)
    with own_gpu() as gpu:
        with recording() as loading:
            runtime = Runtime(open_bundle(version), gpu)
        inputs = blank(runtime, 150)
        with recording() as calls:
            for method in generator.choice(["ap2", "ap1", "mc"], 1000, p=[0.7, 0.25, 0.05]):
                sampling = method == "mc"
                count = generator.integers(1, 21 if sampling else 151)
                runtime.run(inputs[:count], f"mc-{generator.integers(2, 150)}" if sampling else method)
            runtime.run(inputs, "mc-2")
    assert loading.plans and loading.allocations and calls.ours
    assert (calls.plans, calls.allocations, calls.of("free")) == ([], [], [])


def test_without_buckets_the_same_batches_do_build_plans(gpu, monkeypatch):
    monkeypatch.setenv("AP2_GPU_STEPS", "no-buckets")
    runtime = Runtime(open_bundle(BUNDLE), gpu)
    for _ in range(2):
        with recording() as calls:
            for count in range(1, 11):
                runtime.run(blank(runtime, count), "ap2")
    assert calls.plans


@each_version
def test_a_reload_under_load_does_not_touch_a_capture(version, monkeypatch):
    monkeypatch.setenv("AP2_GPU_STEPS", "graphs")
    reloading = threading.Event()

    def sample(runtime):
        """Each new pair of sizes is captured at its first use."""
        reloading.wait()
        for count in (1, 2, 4):
            for samples in (16, 32, 64):
                runtime.run(blank(runtime, count), f"mc-{samples}")

    with own_gpu() as gpu, ThreadPoolExecutor(1) as pool:
        serving, old = (Runtime(open_bundle(version), gpu) for _ in range(2))
        with configured(capture_ms=5), recording() as calls:
            load = pool.submit(sample, serving)
            reloading.set()
            del old
            gc.collect()
            Runtime(open_bundle(version), gpu)
            load.result()
    assert calls.captures and calls.allocations and calls.of("free")
    assert calls.intrusions == []
    assert len({call.thread for call in calls}) == 1


def test_weights_loaded_later_lie_outside_the_memory_that_a_capture_uses(monkeypatch):
    monkeypatch.setenv("AP2_GPU_STEPS", "graphs")
    with own_gpu() as gpu:
        _serving = Runtime(bundle := open_bundle(BUNDLE), gpu)
        with recording() as calls:
            Runtime(bundle, gpu)
    largest_weight = max(len(tensor.raw_data) for tensor in bundle.graph("ap1").graph.initializer)
    assert largest_weight in {call.amount for call in calls.allocations}


def test_the_models_share_their_memory_and_stay_within_its_limit(caplog):
    before = memory_in_use()
    with own_gpu(memory_mb=600) as gpu:
        runtimes = []
        for version in [*BUNDLES.values()] * 2:
            runtimes.append(runtime := Runtime(open_bundle(version), gpu))
            for method, count in (("ap2", 128), ("mc-100", 13)):
                runtime.run(blank(runtime, count), method)
                assert memory_in_use() - before <= 600e6
    assert caplog.text == ""


def test_reloads_leave_no_memory_behind():
    with own_gpu() as gpu:
        used = []
        for _ in range(4):
            _serving = Runtime(
                open_bundle(BUNDLE), gpu
            )  # as in a server, the old one goes after the new one came
            gc.collect()
            used.append(memory_in_use())
    assert used[3] - used[1] < 1e6


@each_version
def test_past_the_limit_one_request_gets_a_503_and_the_next_succeeds(version, caplog):
    before = memory_in_use()
    with unused_gpu() as name, client_of(models=(version,), device=name, gpu_memory_mb=25) as client:
        assert "does not fit in the GPU's memory" in caplog.text
        refused = post(client, method="mc-5000")
        assert_error(refused, 503, "gpu_out_of_memory", name, "25 MB", "AP2_GPU_MEMORY_MB")
        assert refused.headers["Retry-After"]
        assert [post(client, method=method).status_code for method in ("ap2", "mc-10")] == [200, 200]
        assert memory_in_use() - before <= 25e6


def test_a_gpu_that_another_program_has_filled_fails_one_request_too(monkeypatch):
    monkeypatch.setenv("AP2_GPU_STEPS", "no-buckets")  # so that no memory is taken at load
    with unused_gpu() as name, client_of(device=name) as client:
        with configured(memory=memory_in_use() + 20_000_000):
            assert_error(post(client, method="mc-1000"), 503, "gpu_out_of_memory")
            assert post(client).status_code == 200
        assert post(client, method="mc-1000").status_code == 200


def test_a_model_that_does_not_fit_is_refused_and_the_others_serve(tmp_path):
    before = memory_in_use()
    for name in "abcdefghijkl":
        shutil.copytree(BUNDLE, tmp_path / name)
    with unused_gpu() as name, client_of(models=(tmp_path,), device=name, gpu_memory_mb=12) as client:
        listing = client.get("/models").json()
        assert "out of memory" in str(listing["refused"])
        assert post(client, model=listing["models"][0]["name"]).status_code == 200
        assert memory_in_use() - before <= 12e6


def test_under_graphs_the_weights_cannot_take_memory_past_the_limit(monkeypatch):
    monkeypatch.setenv("AP2_GPU_STEPS", "graphs")
    model, before, kept = open_bundle(BUNDLE).graph("ap1"), memory_in_use(), []
    with own_gpu(memory_mb=5) as gpu, pytest.raises(GpuMemoryError):
        for _ in range(20):
            kept.append(Session(model, gpu, max_rows=4))
    assert kept and memory_in_use() - before <= 6e6  # a replay's buffers lie outside the limit
