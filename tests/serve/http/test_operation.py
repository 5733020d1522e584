"""Logs, metrics, reloading, workers and shutdown, against real processes."""

import http.client
import json
import logging
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from ap2serve.serving.logs import Formatter
from tests.serve.helpers import (
    SAMPLES,
    assert_error,
    assert_same_answer,
    copy_bundle,
    encoded,
    eventually,
    serving,
)


def test_a_request_id_leads_to_its_log_line(server):
    forged = 'x\n{"message": "request"}'
    server.post("/predict", params={forged: 1}, headers={"X-Request-Id": "trace-1"})
    made_up = server.post("/predict", content=SAMPLES[0], headers={"X-Request-Id": "a b"}).headers[
        "X-Request-Id"
    ]
    eventually(lambda: server.events("request")[-1]["request_id"] == made_up)
    refused, answered = server.events("request")[-2:]
    assert (refused["request_id"], refused["status"], refused["code"]) == ("trace-1", 400, "unknown_option")
    assert (len(made_up), answered["status"], answered["model"], answered["images"]) == (
        32,
        200,
        "fashion-mnist",
        1,
    )


def test_text_logs_keep_a_name_on_one_line():
    record = logging.makeLogRecord(
        {"msg": "request", "levelname": "INFO", "fields": {"error": "a\n\x1b[2J.png"}}
    )
    assert Formatter(as_json=False).format(record).endswith("request error=a\\n\\x1b[2J.png")


def test_metrics_count_what_was_answered(server):
    mine = {"model": "fashion-mnist"}
    series = [
        ("ap2_requests_total", {"route": "/predict", "status": "200"}),
        ("ap2_request_seconds_count", mine | {"method": "ap1"}),
        ("ap2_queue_seconds_count", mine | {"method": "ap1"}),
        ("ap2_run_seconds_count", mine | {"method": "ap1"}),
        ("ap2_decode_seconds_count", mine),
        ("ap2_batch_size_sum", mine),
        ("ap2_images_total", mine),
        ("ap2_unfamiliar_images_total", mine),
        ("ap2_prediction_set_size_sum", mine),
        ("ap2_entropy_nats_sum", mine),
    ]
    before = [server.metric(name, **labels) for name, labels in series]
    files = [("file", SAMPLES[0]), ("file", encoded(Image.new("L", (28, 28), 255)))]
    answers = server.post("/predict?method=ap1", files=files).json()["predictions"]
    changes = [
        server.metric(name, **labels) - old for (name, labels), old in zip(series, before, strict=True)
    ]
    sizes, nats = sum(len(a["prediction_set"]) for a in answers), sum(a["entropy"] for a in answers)
    assert changes == pytest.approx([1, 1, 1, 1, 1, 2, 2, 1, sizes, nats])
    assert server.metric("ap2_model_info", provider="CPUExecutionProvider", version="2") == 1


def test_clients_cannot_add_label_values(server):
    server.get("/chosen-by-client")
    server.get("/v2/models/chosen-by-client")
    server.predict(method="mc-17")
    text = server.get("/metrics").text
    assert "chosen-by-client" not in text
    assert "mc-17" not in text
    assert all(family.name.startswith("ap2_") for family in text_string_to_metric_families(text))


def test_reloading_fails_no_request(tmp_path, expected):
    copy_bundle(tmp_path / "clothes/1")
    versions, stop = [], threading.Event()

    def ask(server):
        while not stop.wait(0.005):
            reply = server.post("/predict", content=SAMPLES[0]).raise_for_status().json()
            assert_same_answer(reply["predictions"][0], expected[0])
            versions.append(reply["version"])

    with serving("--models", tmp_path, "--reload-s", 0.05) as server, ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(ask, server)
        try:
            copy_bundle(tmp_path / "clothes/3", format_version=99)
            copy_bundle(tmp_path / "clothes/2")
            eventually(lambda: traffic.done() or versions[-1:] == ["2"])
            assert [refused["bundle"] for refused in server.get("/models").json()["refused"]] == ["clothes/3"]
            assert server.metric("ap2_refused_bundles") == 1
            shutil.rmtree(tmp_path / "clothes/2")
            eventually(lambda: traffic.done() or versions[-1] == "1")
            eventually(lambda: server.metric("ap2_model_info", version="2") == 0)
        finally:
            stop.set()
        traffic.result()


def test_sigterm_while_starting_stops_the_server_even_inside_a_finaliser():
    program = """if True:
        import signal
        from ap2serve.http import server
        from ap2serve.serving import service
        class Garbage:
            def __del__(self):
                signal.raise_signal(signal.SIGTERM)
        service.choose_device = lambda *_, **__: [bool(Garbage()), 1 / 0]
        server.run_server(server.Settings(port=0))
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr


def test_sighup_scans_the_folder_and_sigterm_drains_and_neither_fails_a_request(tmp_path, expected):
    copy_bundle(tmp_path / "clothes/1")
    with serving("--drain-s", 2, "--models", tmp_path, "--reload-s", 0) as server:
        unfinished = server.connect("/predict", f"Content-Length: {len(SAMPLES[0])}")
        copy_bundle(tmp_path / "clothes/2")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.get("/models").json()["models"][0]["version"] == "2")
        server.process.terminate()
        eventually(lambda: server.get("/readyz").status_code == 503)
        assert_error(server.get("/v2/health/ready"), 503, "draining")
        assert_same_answer(server.predict(), expected[0])
        eventually(lambda: not server.is_listening())
        with unfinished:
            unfinished.sendall(SAMPLES[0])
            response = http.client.HTTPResponse(unfinished)
            response.begin()
            assert_same_answer(json.loads(response.read())["predictions"][0], expected[0])
        assert server.process.wait(60) == 0
