"""The GPU path's logic on the CPU provider. The tests that take `gpu` need a real one.

tests/cuda_stand_in runs the rest on the CUDA provider itself.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ap2serve.backend import ort
from ap2serve.backend.buckets import Buckets
from ap2serve.backend.gpu_setups import wanted_steps
from ap2serve.backend.load_check import made_up_feeds
from ap2serve.backend.native import cuda_library
from ap2serve.backend.replay import Replay
from ap2serve.backend.sessions import Session
from ap2serve.errors import DeviceError
from tests.serve.backend.graphs import moment_network, sampling_network


def sampling_feeds(images, samples, seed):
    generator = np.random.default_rng(seed)
    return {
        "features": generator.normal(size=(images, 16, 7, 5)).astype("f"),
        "rows": generator.integers(images, size=samples),
        "keys": generator.integers(2**63, size=samples),
    }


@pytest.mark.parametrize("replayed", [False, True])
def test_buckets_give_each_caller_its_own_rows_and_masks(cpu, replayed):
    model = sampling_network(16)
    plain = Session(model, cpu, native=False)
    runner = ort.open_session(model, cpu, ort.session_options(cpu))
    buckets = Buckets(Replay(runner, "cpu", 0) if replayed else runner, model.graph, max_rows=20)
    sizes = [(1, 1), (3, 5), (4, 8), (3, 5), (3, 7), (1, 33), (5, 32)] * 3
    feeds = [sampling_feeds(*size, seed) for seed, size in enumerate(sizes)]
    with ThreadPoolExecutor(1 if replayed else 3) as pool:
        results = list(pool.map(lambda one: buckets.run(plain.output_names, one), feeds))
    for one, result in zip(feeds, results, strict=True):
        assert_allclose(result, plain.run(one), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("max_rows", "smallest", "largest"), [(1, 1, 1), (100, 1, 64), (128, 1, 128), (1337, 8, 1024)]
)
def test_any_number_of_rows_runs_in_at_most_eight_sizes(max_rows, smallest, largest):
    seen = set()

    class Echo:
        def run(self, _, feeds):
            seen.add(len(feeds["keys"]))
            return [feeds["keys"]]

    buckets = Buckets(Echo(), sampling_network(16).graph, max_rows)
    for count in range(1, 2 * max_rows + 2):
        keys = np.arange(count)
        assert np.array_equal(buckets.run([], {"features": np.ones(1), "rows": keys, "keys": keys})[0], keys)
    assert sorted(seen) == buckets.sizes
    assert (min(seen), max(seen)) == (smallest, largest) and len(seen) <= 8


@pytest.mark.parametrize(
    ("given", "added", "removed"),
    [
        ("", [], []),
        ("kernels", [], []),
        ("buckets", [], []),
        ("Kernels, graphs", ["graphs"], []),
        ("tf32", ["tf32"], []),
        ("tf32 NO-KERNELS", ["tf32"], ["kernels"]),
    ],
)
def test_steps_change_the_default(monkeypatch, given, added, removed):
    monkeypatch.setenv("AP2_GPU_STEPS", given)
    assert set(wanted_steps()) == {"kernels", "buckets", *added}.difference(removed)


@pytest.mark.parametrize(
    ("given", "cause"), [("Kernels, turbo", "no step 'turbo'"), ("graphs,no-buckets", "need buckets")]
)
def test_steps_that_make_no_sense_are_refused(monkeypatch, given, cause):
    monkeypatch.setenv("AP2_GPU_STEPS", given)
    with pytest.raises(DeviceError, match=cause):
        wanted_steps()


@pytest.mark.parametrize("steps", ["", "no-kernels", "no-buckets", "no-kernels,no-buckets", "graphs"])
def test_each_step_agrees_with_the_cpu(gpu, cpu, monkeypatch, caplog, steps):
    monkeypatch.setenv("AP2_GPU_STEPS", steps)
    images = [
        {"image": np.random.default_rng(n).normal(size=(n, 3, 13, 11)).astype("f")} for n in (3, 4, 65, 130)
    ]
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
    options = ort.session_options(gpu, cuda_library() if native else None)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for axis in ("N", "samples"):  # with sizes fixed, the arithmetic on shapes folds away
        options.add_free_dimension_override_by_name(axis, 2)
    model = build(16)
    outputs = ort.open_session(model, gpu, options).run(None, made_up_feeds(model, 2))
    assert np.isfinite(outputs[0]).all()
