"""Starts each server on loopback with given settings, and says how to send it one picture."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

PEERS = Path(__file__).resolve().parent / "peers"


class Launch(NamedTuple):
    command: list
    path: str
    body: Callable  # of a picture in base64, and whether to decode it at a reduced size


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ap2serve(peers, folder, port, settings):
    options = [f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "ap2serve", "serve", f"--port={port}", "--log-level=warning", *options]
    return Launch(command, "/predict", lambda picture, _: {"images": [picture]})


def litserve(peers, folder, port, settings):
    command = [peers / "bin/python", PEERS / "litserve_server.py", json.dumps({**settings, "port": port})]
    return Launch(command, "/predict", lambda picture, reduced: {"images": [picture], "reduced": reduced})


def mlserver(peers, folder, port, settings):
    server = {"host": "127.0.0.1", "http_port": port, "grpc_port": free_port(), "metrics_endpoint": None}
    server |= {"debug": False, "gzip_enabled": False, "parallel_workers": settings["workers"]}
    model = {"name": "plain", "implementation": "mlserver_model.Classifier"}
    model |= {"max_batch_size": settings["batch"], "max_batch_time": settings["wait_ms"] / 1000}
    model |= {"parameters": {"extra": {"threads": settings["threads"]}}}
    (folder / "settings.json").write_text(json.dumps(server))
    (folder / "model-settings.json").write_text(json.dumps(model))

    def body(picture, reduced):
        name = "reduced" if reduced else "image"
        return {"inputs": [{"name": name, "shape": [1], "datatype": "BYTES", "data": [picture]}]}

    return Launch([peers / "bin/mlserver", "start", folder], "/v2/models/plain/infer", body)


@contextmanager
def running(launch, port, folder, picture):
    """The URL, the first reply and the process id, once the server answers. Its workers end with it."""
    url, log = f"http://127.0.0.1:{port}{launch.path}", folder / "server.log"
    paths = os.pathsep.join(filter(None, [str(PEERS), os.environ.get("PYTHONPATH")]))
    environment = {
        **os.environ,
        "PYTHONPATH": paths,
        "OTEL_SDK_DISABLED": "true",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    with log.open("w") as output:
        server = subprocess.Popen(
            launch.command, cwd=folder, env=environment, stdout=output, stderr=output, process_group=0
        )
    try:
        deadline = time.monotonic() + 60
        while not (reply := answer(url, launch.body(picture, False))):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{launch.command} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.3)
        yield url, reply, server.pid
    finally:
        server.terminate()
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            server.wait(2)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def cpu_seconds(group):
    """Of all processes in a group. Linux only."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            ticks += (int(fields[11]) + int(fields[12])) * (int(fields[2]) == group)
    return ticks / os.sysconf("SC_CLK_TCK")


def answer(url, body):
    with suppress(httpx.HTTPError):
        return httpx.post(url, json=body, timeout=60, trust_env=False).raise_for_status().json()
