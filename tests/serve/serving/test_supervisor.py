"""Two workers under faults. Each test takes one server through several, since a start is dear."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import httpx

from tests.serve.helpers import (
    AP2,
    NO_SAMPLE_LIMIT,
    SAMPLES,
    assert_same_answer,
    copy_bundle,
    eventually,
    paused,
    serving,
)

# No file can be made or grow, as on a full disk. The log is a file too, so it is sent through a pipe.
FULL_DISK = """
    import os, resource, subprocess, sys
    if not os.environ.get("IS_FULL"):
        os.environ["IS_FULL"] = "1"
        copier = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=2)
        os.dup2(copier.stdin.fileno(), 2)
        sys.stderr = open(2, "w", buffering=1, closefd=False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
"""


def workers(server, count=2):
    """The ids of the workers in service, once there are so many."""
    server.client.headers["Connection"] = "close"  # a kept connection would die with its worker
    eventually(lambda: server.metric("ap2_queue_capacity") == 256 * count)
    lost = {event["pid"] for event in server.events("worker lost")}
    return [event["pid"] for event in server.events("device chosen") if event["pid"] not in lost][:count]


def from_each(server, pids, path="/predict"):
    """One reply from each worker, taken while the other is stopped."""
    replies = []
    for other in reversed(pids):
        with paused(other):
            replies.append(httpx.post(server.url + path, content=SAMPLES[0], trust_env=False, timeout=60))
    return [reply.raise_for_status().json() for reply in replies]


def kill(server, pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: pid in [event["pid"] for event in server.events("worker lost")])


def port_is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True


def test_a_replacement_keeps_the_counts_and_the_default_on_a_full_disk(tmp_path):
    copy_bundle(tmp_path / "plants/1")
    flags = ("--workers", 2, "--models", tmp_path, "--reload-s", 0.1)
    with serving(*flags, fault=FULL_DISK, PROMETHEUS_MULTIPROC_DIR=str(tmp_path / "gone")) as server:
        first = workers(server)
        from_each(server, first)
        eventually(lambda: server.metric("ap2_images_total") == 2)
        copy_bundle(tmp_path / "birds/1")
        eventually(lambda: len(server.events("model loaded")) == 4)

        os.kill(first[0], signal.SIGSTOP)
        assert server.metric("ap2_images_total") == 2  # a stopped worker counts as it last reported
        kill(server, first[0])
        assert [event["cause"] for event in server.events("worker lost")] == ["Signal 9 ended it."]
        second = workers(server)
        assert [reply["model"] for reply in from_each(server, second)] == ["plants", "plants"]
        eventually(lambda: server.metric("ap2_images_total") == 4)
        assert server.metric("ap2_model_info") == 2

        os.kill(second[0], signal.SIGSTOP)
    assert server.process.returncode == 0
    assert port_is_free(server.port)


def test_a_damaged_bundle_spares_the_healthy_worker_and_no_worker_outlives_the_supervisor(tmp_path, expected):
    copy_bundle(tmp_path / "plants/1")
    manifest = copy_bundle(tmp_path / "plants/2") / "manifest.json"
    with serving("--workers", 2, "--models", tmp_path) as server:
        doomed, healthy = workers(server)
        whole = shutil.copy(manifest, tmp_path / "whole")
        manifest.write_text("{")
        kill(server, doomed)
        eventually(lambda: len(server.events("worker lost")) == 2)
        assert any("The other workers serve plants/2" in event["message"] for event in server.log())
        assert_same_answer(server.predict(version=2), expected[0])

        shutil.move(whole, manifest)
        assert healthy in workers(server)

        server.process.kill()
        eventually(lambda: port_is_free(server.port))


def test_a_busy_worker_sends_clients_away_and_sighup_restarts_the_workers_one_at_a_time(expected):
    def keeps_connection():
        reply = httpx.post(f"{server.url}/predict", content=SAMPLES[0], trust_env=False, timeout=60)
        return reply.raise_for_status().headers.get("Connection") != "close"

    with serving("--workers", 2, *NO_SAMPLE_LIMIT) as server:
        first = workers(server)
        assert keeps_connection()
        with paused(first[1]), server.endless_request():
            eventually(lambda: not keeps_connection())
        eventually(lambda: server.metric("ap2_queue_depth") == 0)
        assert keeps_connection()

        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: len(server.events("worker restarted")) == 2)
        assert {event["pid"] for event in server.events("worker restarted")} == set(first)
        assert len(server.events("device chosen")) >= 3  # a new one served before the second left
        assert_same_answer(server.predict(), expected[0])
        assert not server.events("worker lost")


def test_a_stuck_or_silent_worker_is_replaced():
    fault = """
        import time
        from ap2serve.inference.model import Model
        from ap2serve.serving import supervisor, watchdog
        watchdog.GRACE_S, answer, trouble = 4, Model.answer, supervisor._Worker.trouble
        def impatient(worker):
            supervisor.SILENCE_S = 6 if worker.heartbeat else 60  # a start may be slow on a busy machine
            return trouble(worker)
        supervisor._Worker.trouble = impatient
        Model.answer = lambda self, x, options, *more: time.sleep(options.top_k or 0) or answer(self, x, options, *more)
    """
    with serving("--workers", 2, "--timeout-s", 1, fault=fault) as server:
        silent, stuck = workers(server)
        os.kill(silent, signal.SIGSTOP)
        httpx.post(f"{server.url}/predict?top_k=1000", content=SAMPLES[0], trust_env=False, timeout=60)
        eventually(lambda: len(server.events("worker lost")) >= 2)
        causes = {event["pid"]: event["cause"] for event in server.events("worker lost")}
        assert "did not answer" in causes[silent]
        assert "ap2-one-pass has been stuck" in causes[stuck]
        eventually(server.is_listening)


def test_workers_that_cannot_start_end_the_server(tmp_path):
    command = [*AP2, "serve", "--port", "0", "--workers", "2", "--models", str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "holds no bundle" in result.stderr
    assert "Traceback" not in result.stderr
