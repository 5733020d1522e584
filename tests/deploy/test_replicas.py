"""Three replicas behind deploy/nginx.conf, under load, while they are restarted or killed."""

import getpass
import http.client
import json
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.deploy.tools import ROOT, daemon, free_ports
from tests.serve.helpers import SAMPLES, assert_same_answer, eventually, serving

CLIENTS = 12
LONGEST_LOAD_S = 300


class Replicas:
    def __init__(self, stack, ports):
        self._stack, self._ports = stack, ports
        self.servers = [None] * len(ports)
        for number in range(len(ports)):
            self.start(number)

    def start(self, number):
        flags = ["--port", self._ports[number], "--drain-s", 1]
        self.servers[number] = self._stack.enter_context(serving(*flags))

    def wait_until_busy(self, number):
        server = self.servers[number]
        enough = server.metric("ap2_images_total") + 300
        eventually(lambda: time.sleep(0.2) or server.metric("ap2_images_total") >= enough)


@contextmanager
def balanced(folder, resend):
    """Without `resend`, nginx tries another replica only if it could not connect."""
    ports = free_ports(4)
    config = (ROOT / "deploy/nginx.conf").read_text()
    for number, port in enumerate(ports):
        config = config.replace(f"127.0.0.1:800{number}", f"127.0.0.1:{port}")
    assert " non_idempotent;" in config
    config = config if resend else config.replace(" non_idempotent;", ";")
    paths = "".join(
        f"{use}_temp_path {folder}/{use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; user {getpass.getuser()}; pid {folder}/pid; error_log stderr; events {{}}\n"
        f"http {{ access_log off; {paths}\n{config} }}"
    )
    arguments = ["-e", "stderr", "-c", folder / "nginx.conf"]
    with ExitStack() as stack:
        replicas = Replicas(stack, ports[1:])
        with daemon(folder, "nginx", *arguments, ready=f"http://127.0.0.1:{ports[0]}/readyz"):
            yield ports[0], replicas


@contextmanager
def load(port, expected):
    """Counts replies by status. Clients never retry, and each answer must be that of its own image."""
    stop, deadline = threading.Event(), time.monotonic() + LONGEST_LOAD_S

    def client(seed):
        choices, replies = random.Random(seed), []
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            while not stop.is_set():
                assert time.monotonic() < deadline, "the load ended before the test did"
                sample = choices.randrange(len(SAMPLES))
                connection.request("POST", "/predict", SAMPLES[sample])
                reply = connection.getresponse()
                replies.append((sample, reply.status, reply.read()))
        return replies

    statuses = Counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        try:
            yield statuses
        finally:
            stop.set()
    for sample, status, body in (reply for each in clients for reply in each.result()):
        statuses[status] += 1
        if status == 200:
            (answer,) = json.loads(body)["predictions"]
            assert_same_answer(answer, expected[sample])
    print(f"replies by status: {dict(statuses)}")


def test_rolling_restart_loses_no_request(tmp_path, expected):
    with balanced(tmp_path, resend=True) as (port, replicas), load(port, expected) as statuses:
        for number in range(3):
            replicas.wait_until_busy(number)
            server = replicas.servers[number]
            # Sent past nginx, whose resending would hide a replica that drops what it has begun.
            with server.connect("/predict", f"Content-Length: {len(SAMPLES[0])}") as unfinished:
                server.process.terminate()
                eventually(lambda server=server: not server.is_listening())
                unfinished.sendall(SAMPLES[0])
                assert unfinished.recv(100).startswith(b"HTTP/1.1 200")
            assert server.process.wait(30) == 0
            replicas.start(number)
            replicas.wait_until_busy(number)
    assert set(statuses) == {200}
    print("resent after a reset:", (tmp_path / "nginx.log").read_text().count("while reading response"))


@pytest.mark.parametrize("resend", [True, False])
def test_killing_a_replica_gives_no_wrong_answer(tmp_path, expected, resend):
    with balanced(tmp_path, resend) as (port, replicas), load(port, expected) as statuses:
        replicas.wait_until_busy(0)
        victim = replicas.servers[0].process
        victim.send_signal(signal.SIGSTOP)  # so that it surely dies with requests in its hands
        time.sleep(0.5)
        victim.kill()
        replicas.wait_until_busy(1)
        replicas.wait_until_busy(2)
    assert set(statuses) == ({200} if resend else {200, 502})
    assert statuses[502] <= CLIENTS
