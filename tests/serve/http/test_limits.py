"""Limits, keys, deadlines and overload, against a real process."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest
from PIL import Image

from tests.serve.helpers import (
    NO_SAMPLE_LIMIT,
    SAMPLES,
    assert_error,
    assert_same_answer,
    b64,
    encoded,
    eventually,
    paused,
    serving,
)


def error_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())["code"]


def wait_for_depth(server, depth):
    eventually(lambda: server.metric("ap2_queue_depth") == depth)


def test_keys_guard_everything_but_probes_and_the_page(strict_server):
    with httpx.Client(base_url=strict_server.url, trust_env=False) as stranger:
        for path in (
            "/healthz",
            "/readyz",
            "/v2/health/live",
            "/v2/health/ready",
            "/",
            "/docs",
            "/static/page.js",
        ):
            assert stranger.get(path).status_code == 200
        for path in ("/models", "/metrics", "/v2/models/fashion-mnist", "/page/samples"):
            assert_error(stranger.get(path), 401, "unauthorized")
        for headers, status in [
            ({}, 401),
            ({"X-API-Key": "firs"}, 401),
            ({"X-API-Key": "first,second"}, 401),
            ({"Authorization": "Basic first"}, 401),
            ({"X-API-Key": "first"}, 200),
            ({"Authorization": "bearer second"}, 200),
        ]:
            assert stranger.post("/predict", content=SAMPLES[0], headers=headers).status_code == status


def test_images_are_limited_in_number_and_size(strict_server):
    post = strict_server.post
    assert post("/predict", files=[("file", SAMPLES[0])] * 3).status_code == 200
    assert_error(post("/predict", files=[("file", SAMPLES[0])] * 4), 413, "too_many_images", "3")
    assert_error(post("/predict", files=[("file", b"")] * 500), 413, "too_many_images")
    assert_error(post("/predict", json={"images": [b64(SAMPLES[0])] * 4}), 413, "too_many_images")
    strict_server.predict(encoded(Image.new("1", (1000, 1000))))
    for size in ((1000, 1001), (3000, 3000)):
        assert_error(
            post("/predict", content=encoded(Image.new("1", size))), 413, "image_too_large", "megapixels"
        )


def test_a_large_body_is_refused_before_it_ends(strict_server):
    with strict_server.connect("/predict", "Content-Length: 500001") as announced:
        assert error_on(announced) == (413, "body_too_large")
    with strict_server.connect("/predict", "Transfer-Encoding: chunked") as streamed:
        streamed.sendall(b"%x\r\n%s\r\n" % (500_001, bytes(500_001)))
        assert error_on(streamed) == (413, "body_too_large")


def test_unfinished_uploads_are_bounded_and_leave_room_for_small_requests(strict_server):
    def is_room_for_a_large_upload():
        with strict_server.connect("/predict", "Content-Length: 400000\r\nX-Timeout-S: 0.01") as announced:
            return error_on(announced) != (503, "overloaded")

    with ExitStack() as connections:
        for _ in range(4):
            connections.enter_context(strict_server.connect("/predict", "Content-Length: 450000")).sendall(
                bytes(440_000)
            )
        eventually(lambda: not is_room_for_a_large_upload())
        strict_server.predict()
    eventually(is_room_for_a_large_upload)


def test_an_endless_or_malformed_head_is_refused(strict_server):
    with socket.create_connection(("127.0.0.1", strict_server.port), timeout=60) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 65_536)
        assert error_on(connection) == (431, "headers_too_large")
    with strict_server.connect("/predict?method= ap1", "Content-Length: 0") as connection:
        assert error_on(connection) == (400, "invalid_request")


def test_a_trickled_head_is_cut_off_but_a_slow_body_is_not():
    def is_cut_off():
        with suppress(OSError):
            trickle.sendall(b"x")
            return False
        return True

    with (
        serving(fault="from ap2serve.http import server; server._KEEP_ALIVE_S = 2") as server,
        server.connect("/predict", f"Content-Length: {len(SAMPLES[0])}") as slow,
        socket.create_connection(("127.0.0.1", server.port)) as trickle,
    ):
        trickle.sendall(b"GET /healthz HTTP/1.1\r\nCookie: ")
        eventually(is_cut_off)
        slow.sendall(SAMPLES[0])
        assert slow.recv(12) == b"HTTP/1.1 200"


def test_a_connection_outlives_early_and_bodiless_replies(strict_server):
    with strict_server.connect("/predict", "Content-Length: 10\r\nExpect: 100-continue") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
    for _ in range(2):
        assert strict_server.client.head("/healthz").status_code == 200
        assert_error(strict_server.post("/predict", content=bytes(2_000_000)), 413, "body_too_large")
        assert strict_server.post("/predict", content=SAMPLES[0] + bytes(400_000)).status_code == 200


def test_deadlines(strict_server):
    with strict_server.connect("/predict", "Content-Length: 10\r\nX-Timeout-S: 0.05") as stalled:
        assert error_on(stalled) == (408, "upload_timeout")
    late = strict_server.post(
        "/predict?method=mc-900000000", content=SAMPLES[0], headers={"X-Timeout-S": "0.2"}
    )
    assert_error(late, 504, "deadline_exceeded")
    strict_server.predict(method="mc-2")  # the sampling thread is free again


def test_sampling_blocks_nothing_else_and_stops_when_its_client_leaves(strict_server, expected):
    gone = strict_server.metric("ap2_requests_total", status="499")
    with strict_server.endless_request(), strict_server.endless_request():
        wait_for_depth(strict_server, 2)
        shed = strict_server.post("/predict?method=mc-2", content=SAMPLES[0])
        assert_error(shed, 503, "overloaded", "mc-N")
        assert shed.headers["Retry-After"] == "1"
        assert_same_answer(strict_server.predict(), expected[0])
        assert strict_server.get("/readyz").status_code == 200
    wait_for_depth(strict_server, 0)
    strict_server.predict(method="mc-2")
    assert strict_server.metric("ap2_requests_total", status="499") == gone + 2


def test_a_full_queue_sheds_work_but_answers_probes(expected):
    with serving("--max-queue", 1, *NO_SAMPLE_LIMIT) as server:
        routes = {
            "/predict?top_k=1": "/predict",
            "/v2/models/fashion-mnist/infer": "/v2/models/{model}/infer",
            "/v2/models/fashion-mnist/versions/2/infer": "/v2/models/{model}/versions/{version}/infer",
        }
        with server.endless_request():
            wait_for_depth(server, 1)
            for path, route in routes.items():
                for connection in ("keep-alive", "close"):  # the first is shed below the application
                    headers = {"X-Request-Id": "mine", "Connection": connection}
                    shed = server.post(path, content=bytes(300_000), headers=headers)
                    assert_error(shed, 503, "overloaded", "--max-queue")
                    assert (shed.headers["Retry-After"], shed.headers["X-Request-Id"]) == ("1", "mine")
                    assert server.get("/readyz").status_code == 200
                assert server.metric("ap2_requests_total", route=route, status="503") == 2
            assert server.metric("ap2_errors_total", code="overloaded") == 6
        wait_for_depth(server, 0)
        assert_same_answer(server.predict(), expected[0])


def test_a_burst_is_answered_rightly_or_shed(strict_server, expected):
    body = json.dumps({"images": [b64(image) for image in SAMPLES[:3]], "input_variance": 0}).encode()
    with ExitStack() as stack:
        burst = [
            stack.enter_context(strict_server.connect("/predict", f"Content-Length: {len(body)}"))
            for _ in range(100)
        ]
        with paused(strict_server.process.pid):  # so that all of them arrive at once
            for connection in burst:
                connection.sendall(body)
        statuses = set()
        for response in map(http.client.HTTPResponse, burst):
            response.begin()
            statuses.add(response.status)
            for found, wanted in zip(
                json.loads(response.read()).get("predictions", []), expected, strict=False
            ):
                assert_same_answer(found, wanted)
    assert statuses == {200, 503}
    wait_for_depth(strict_server, 0)


@pytest.mark.parametrize("options", [{}, {"method": "mc-4", "seed": 1}])
def test_answers_do_not_depend_on_neighbours(server, options):
    images = [*SAMPLES, b"not an image"] * 8
    alone = {image: server.predict(image, **options) for image in SAMPLES}
    with ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda image: server.post("/predict", content=image, params=options), images)
    for image, response in zip(images, responses, strict=True):
        if image in alone:
            assert_same_answer(response.json()["predictions"][0], alone[image])
        else:
            assert_error(response, 400, "unsupported_format")
