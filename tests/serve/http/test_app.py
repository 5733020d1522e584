"""The application in this process, where its memory and its failures can be reached."""

import asyncio
import gc
import tracemalloc

import httpx
import pytest

from ap2serve.http import exchange
from ap2serve.http.app import create_app
from ap2serve.serving.settings import Settings
from tests.serve.helpers import SAMPLES, assert_error, b64

INFER = "/v2/models/fashion-mnist/infer"


@pytest.fixture(scope="module")
def app():
    created = create_app(Settings(device="cpu", threads=1, reload_s=0))
    yield created
    created.state.service.close()


async def post(app, path, **sent):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        return await client.post(path, **sent)


def request_for(path, image):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(image)]}
    return {"inputs": [tensor]} if path == INFER else {"images": [b64(image)]}


@pytest.mark.parametrize("path", ["/predict", INFER])
def test_a_refused_body_is_freed_without_the_garbage_collector(app, path, monkeypatch):
    monkeypatch.setattr(exchange, "_WATCH_AFTER_S", 0)

    async def scenario():
        assert (await post(app, path, json=request_for(path, bytes(2_000_000)))).status_code == 400
        await asyncio.sleep(0.05)
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/ap2serve/*")])
        return sum(trace.size for trace in ours.traces)

    gc.disable()
    tracemalloc.start()
    try:
        assert asyncio.run(scenario()) < 1_000_000
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("path", ["/predict", INFER])
def test_a_bug_gives_json_and_a_logged_traceback(app, path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(app.state.service.registry.find(None).runtime, "run", lambda *_, **__: 1 / 0)
        response = asyncio.run(post(app, path, json=request_for(path, SAMPLES[0])))
    assert_error(response, 500, "internal_error")
    assert response.headers["X-Request-Id"] in caplog.text
    assert "ZeroDivisionError" in caplog.text
    assert asyncio.run(post(app, path, json=request_for(path, SAMPLES[0]))).status_code == 200
