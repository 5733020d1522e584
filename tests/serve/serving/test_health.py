"""One process under faults: it goes on serving, or its probes fail."""

import hashlib
import json
import resource
import shutil
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.serve.helpers import (
    BUNDLE,
    SAMPLES,
    assert_error,
    assert_same_answer,
    copy_bundle,
    eventually,
    serving,
)

PROBES = ["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/v2/models/fashion-mnist/ready"]


def test_more_connections_than_descriptors_shut_nobody_out(expected):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limited = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    with serving(fault=limited) as server, ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 3000), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(2400)
        ]
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as newcomer:
            assert newcomer.get("/healthz").status_code == 200
            # With input noise, so that a graph has to be loaded too.
            for options in ({"input_variance": 0.01}, {}):
                reply = newcomer.post("/predict", content=SAMPLES[0], params=options).raise_for_status()
        assert_same_answer(reply.json()["predictions"][0], expected[0])
        assert idle[0].recv(12) == b"HTTP/1.1 503"


def test_failing_metrics_cost_no_thread_and_a_stuck_thread_fails_every_probe(expected):
    fault = """
        import time
        from ap2serve.inference.model import Model
        from ap2serve.serving import batching, watchdog
        watchdog.GRACE_S, answer = 0, Model.answer
        batching.Batcher._observe = lambda *_: open("/")
        def faulty(self, inputs, options, cancelled):
            if options.top_k == 1:
                raise SystemExit
            time.sleep(options.top_k or 0)
            return answer(self, inputs, options, cancelled)
        Model.answer = faulty
    """
    with serving("--timeout-s", 3, fault=fault) as server:
        assert_same_answer(server.predict(), expected[0])
        assert_error(server.post("/predict?top_k=1", content=SAMPLES[0]), 500, "internal_error")
        assert_same_answer(server.predict(), expected[0])
        assert_error(server.post("/predict?top_k=1000", content=SAMPLES[0]), 504, "deadline_exceeded")
        eventually(lambda: server.get("/healthz").status_code == 503)
        for probe in PROBES:
            assert_error(server.get(probe), 503, "unhealthy", "ap2-one-pass")
            assert server.client.head(probe).status_code == 503


def test_a_lost_gpu_fails_every_probe_and_then_ends_the_process():
    fault = """
        from ap2serve.errors import GpuLostError
        from ap2serve.http import server
        from ap2serve.inference.model import Model
        def lost(*_):
            raise GpuLostError("The GPU is lost.")
        Model.answer = lost
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: setattr(server, "UNHEALTHY_S", 1))
    """
    with serving(fault=fault) as server:
        assert_error(server.post("/predict", content=SAMPLES[0]), 503, "gpu_lost")
        for probe in PROBES:
            assert_error(server.get(probe), 503, "unhealthy", "The GPU is lost.")
        server.process.send_signal(signal.SIGUSR1)
        assert server.process.wait(60) == 1


def test_a_link_can_be_pointed_at_a_bundle_of_another_name(tmp_path):
    link = tmp_path / "current"
    link.symlink_to(copy_bundle(tmp_path / "old", name="plants"))
    with serving("--models", link, "--reload-s", 0.05) as server:
        (tmp_path / "next").symlink_to(copy_bundle(tmp_path / "new", name="birds"))
        (tmp_path / "next").replace(link)
        eventually(
            lambda: server.post("/predict", content=SAMPLES[0]).raise_for_status().json()["model"] == "birds"
        )


def test_a_model_that_is_linked_into_the_folder_is_served_beside_the_others(tmp_path):
    copy_bundle(tmp_path / "bundles/mine/1")
    (tmp_path / "bundles/linked").symlink_to(BUNDLE.parent)
    with serving("--models", tmp_path / "bundles") as server:
        for name in ("mine", "linked"):
            assert server.post("/predict", content=SAMPLES[0], params={"model": name}).json()["model"] == name


def test_deleted_versions_give_their_memory_back(tmp_path):
    def resident_mb():
        return (
            int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
            * resource.getpagesize()
            / 1e6
        )

    ballast = bytes(range(256)) * 160_000  # 41 MB, held as a bundle's weights are
    checksums = json.loads((BUNDLE / "manifest.json").read_text())["checksums"]
    checksums["sample-large.png"] = hashlib.sha256(ballast).hexdigest()
    copy_bundle(tmp_path / "plants/1")
    (copy_bundle(tmp_path / "plants/2", checksums=checksums) / "sample-large.png").write_bytes(ballast)
    with serving("--models", tmp_path, "--reload-s", 0.05) as server:
        server.predict(compare="mc-2")
        server.predict()
        before = resident_mb()
        shutil.rmtree(tmp_path / "plants/2")
        eventually(lambda: resident_mb() < before - 41)
