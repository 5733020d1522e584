"""Order and deadlines under load. Work is slowed by sleeping, so that the machine's own speed matters little."""

import http.client
import json
from contextlib import ExitStack

import pytest
from PIL import Image

from tests.serve.helpers import (
    SAMPLES,
    assert_error,
    assert_same_answer,
    copy_bundle,
    encoded,
    eventually,
    serving,
)

PHOTO = encoded(Image.new("L", (1200, 1000)))
# A photo takes 0.2 s on each of two threads. An image takes the model "dear" 0.1 s.
SLOW = """
    import time
    from ap2serve.inference.model import Model
    from ap2serve.serving import decoding
    decode, answer = decoding.decode, Model.answer
    decoding.decode = lambda image, *more: time.sleep(0.2 * (image.width > 1000)) or decode(image, *more)
    def slow(self, inputs, options, cancelled):
        seconds = 0.1 * len(inputs) * (self.name == "dear")
        time.sleep(seconds)
        answers = answer(self, inputs, options, cancelled)
        answers.timings_ms[options.method] += 1000 * seconds
        return answers
    Model.answer = slow
"""


@pytest.fixture(scope="module")
def slow_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("cheap", "dear"):
        copy_bundle(folder / name)
    with serving("--models", folder, fault=SLOW) as running:
        running.predict(model="dear")
        yield running


def burst(server, stack, count, image, model, timeout_s=60):
    framing = f"Content-Length: {len(image)}\r\nX-Timeout-S: {timeout_s}"
    connections = [
        stack.enter_context(server.connect(f"/predict?model={model}", framing)) for _ in range(count)
    ]
    for connection in connections:
        connection.sendall(image)
    return connections


@pytest.mark.parametrize("model", ["cheap", "dear"])
def test_a_small_image_passes_a_backlog_of_photos(slow_server, expected, model):
    eventually(lambda: slow_server.metric("ap2_queue_depth") == 0)
    with ExitStack() as stack:
        burst(slow_server, stack, 200, PHOTO, model)
        eventually(lambda: slow_server.metric("ap2_queue_depth") > 150)
        for image in (SAMPLES[0], SAMPLES[0] + bytes(100_000)):
            assert_same_answer(slow_server.predict(image, model=model), expected[0])
        assert slow_server.metric("ap2_queue_depth") > 100


@pytest.mark.parametrize(
    ("image", "model"), [(PHOTO, "cheap"), (SAMPLES[0], "dear")], ids=["decoding", "model"]
)
def test_what_cannot_finish_in_time_is_refused_before_its_deadline(slow_server, image, model):
    def outcome(connection):
        response = http.client.HTTPResponse(connection)
        response.begin()
        return json.loads(response.read()).get("code")

    eventually(lambda: slow_server.metric("ap2_queue_depth") == 0)
    with ExitStack() as stack:
        connections = burst(slow_server, stack, 250, image, model, timeout_s=12)  # 25 s of work
        assert [outcome(connections[0]), outcome(connections[-1])] == [None, "overloaded"]
        assert slow_server.metric("ap2_queue_depth") > 40  # older ones, with the same deadline, still wait

        hasty = slow_server.post(f"/predict?model={model}", content=image, headers={"X-Timeout-S": "1"})
        assert_error(hasty, 503, "overloaded", "would take about", "its deadline is 1 s")


def test_a_request_too_long_for_its_own_deadline_is_told_so_early(slow_server):
    eventually(lambda: slow_server.metric("ap2_queue_depth") == 0)
    files, before = [("file", SAMPLES[0])] * 250, slow_server.metric("ap2_batch_size_sum")
    response = slow_server.post("/predict?model=dear", files=files, headers={"X-Timeout-S": "12"})
    assert_error(response, 504, "deadline_exceeded", "would take about")
    assert slow_server.metric("ap2_batch_size_sum") - before < 60  # its deadline has room for 120
    fits = slow_server.post("/predict?model=dear", files=files[:10])
    assert len(fits.json()["predictions"]) == 10
