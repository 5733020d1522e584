import asyncio
import threading

import numpy as np
import pytest

from ap2serve.backend.devices import choose_device
from ap2serve.errors import ImageError
from ap2serve.inference.model import Model
from ap2serve.inference.options import parse_options
from ap2serve.serving import batching
from ap2serve.serving.batching import Batcher
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.watchdog import Watchdog
from ap2serve.tasks import open_bundle
from tests.serve.helpers import BUNDLE

AP2, AP1 = parse_options([]), parse_options([("compare", "ap1")])
INPUTS = np.random.default_rng(0).normal(size=(8, 1, 1, 28, 28)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    return Model(open_bundle(BUNDLE), choose_device("cpu", 1))


@pytest.fixture
def run_behind_a_pass(model, monkeypatch):
    """Queues jobs while an earlier one holds the thread. Gives their outcomes, and the batch sizes that ran."""
    sizes, entered, release, run = [], threading.Event(), threading.Event(), model.runtime.run

    def held(batch, method, **keywords):
        entered.set()
        release.wait(60)
        sizes.extend([len(batch.tensor)] if method == "ap2" else [])
        return run(batch, method, **keywords)

    async def scenario(jobs, cancel):
        batcher = Batcher("test", 1, 4, Metrics(), Watchdog(60))
        first = asyncio.create_task(batcher.submit(model, AP2, INPUTS[0]))
        assert await asyncio.to_thread(entered.wait, 60)  # it began alone, without waiting for company
        tasks = [asyncio.create_task(batcher.submit(model, *job)) for job in jobs]
        await asyncio.sleep(0)
        for index in cancel:
            tasks[index].cancel()
        await asyncio.sleep(0)
        release.set()
        _, *outcomes = await asyncio.gather(first, *tasks, return_exceptions=True)
        batcher.close()
        return outcomes, sizes[1:]

    monkeypatch.setattr(model.runtime, "run", held)
    monkeypatch.setattr(batching, "_BATCH_S", 1000)
    return lambda jobs, cancel=(): asyncio.run(scenario(jobs, cancel))


def test_waiting_jobs_share_passes_and_get_their_own_answers(model, run_behind_a_pass):
    jobs = [(AP1 if k in (1, 4) else AP2, inputs) for k, inputs in enumerate(INPUTS)]
    outcomes, sizes = run_behind_a_pass(jobs)
    assert sizes == [4, 2, 2]
    for (options, inputs), outcome in zip(jobs, outcomes, strict=True):
        for method, columns in model.answer(inputs, options).columns.items():
            np.testing.assert_allclose(
                outcome.columns[method]["probabilities"], columns["probabilities"], atol=1e-5
            )


def test_a_bad_job_fails_alone(run_behind_a_pass):
    outcomes, _ = run_behind_a_pass(
        [(AP2, INPUTS[1]), (AP2, np.full_like(INPUTS[2], 3e38)), (AP2, INPUTS[3])]
    )
    assert [isinstance(outcome, ImageError) for outcome in outcomes] == [False, True, False]


def test_cancelled_jobs_never_run(run_behind_a_pass):
    _, sizes = run_behind_a_pass([(AP2, inputs) for inputs in INPUTS[:3]], cancel=[0, 2])
    assert sizes == [1]


def test_each_thread_runs_a_pass_of_its_own(model, monkeypatch):
    together, answer = threading.Barrier(2, timeout=60), model.answer

    def meeting(*arguments):
        together.wait()
        return answer(*arguments)

    async def scenario():
        batcher = Batcher("test", 2, 1, Metrics(), Watchdog(60))
        outcomes = await asyncio.gather(*(batcher.submit(model, AP2, inputs) for inputs in INPUTS))
        batcher.close()
        return outcomes

    monkeypatch.setattr(model, "answer", meeting)
    for inputs, outcome in zip(INPUTS, asyncio.run(scenario()), strict=True):
        wanted = answer(inputs, AP2).columns["ap2"]["probabilities"]
        np.testing.assert_array_equal(outcome.columns["ap2"]["probabilities"], wanted)
