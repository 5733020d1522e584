"""A real server process, and the built-in bundle's samples."""

import base64
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from ap2serve.bundle.files import resolve

BUNDLE = resolve("fashion-mnist")
SAMPLE_FILES = sorted(BUNDLE.glob("sample-*.png"))
SAMPLES = [path.read_bytes() for path in SAMPLE_FILES]
AP2 = [sys.executable, "-m", "ap2serve"]


def encoded(image, kind="PNG", **settings):
    if kind == "HEIF":  # only the dev extra has an encoder, and other environments use this file too
        import_module("pillow_heif").register_heif_opener()
        import_module("pi_heif").register_heif_opener()  # the server's own decoder takes its place back
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def in_fourteen_bits(path):
    return encoded(Image.fromarray(np.asarray(Image.open(path)) * np.uint16(64)))


def b64(data):
    return base64.b64encode(data).decode()


def copy_bundle(target, **changes):
    shutil.copytree(BUNDLE, target, ignore=shutil.ignore_patterns("manifest.json"))
    manifest = json.loads((BUNDLE / "manifest.json").read_text("utf-8"))
    (target / "manifest.json").write_text(json.dumps(manifest | changes))
    return target


def assert_same_answer(found, expected):
    for field in ("probabilities", "variances", "logit_means", "entropy"):
        assert (found[field] is None) == (expected[field] is None)
        if expected[field] is not None:
            np.testing.assert_allclose(found[field], expected[field], rtol=1e-5, atol=1e-5)


def assert_error(response, status, code, *words):
    assert (response.status_code, response.json().get("code")) == (status, code), response.text
    for word in words:
        assert word in response.json()["error"]


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Server:
    def __init__(self, process, log_file, key):
        self.process, self._log_file, self._key = process, log_file, key
        self.url = eventually(lambda: self._alive() and self.events("serving"))[0]["url"]
        self.port = int(self.url.rpartition(":")[2])
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = httpx.Client(base_url=self.url, headers=self.headers, timeout=60, trust_env=False)
        self.get, self.post = self.client.get, self.client.post
        eventually(lambda: self._alive() and self.is_listening())

    def _alive(self):
        assert self.process.poll() is None, self._log_file.read_text()
        return True

    def is_listening(self):
        try:
            return self.get("/healthz").is_success
        except httpx.TransportError:
            return False

    def log(self):
        lines = self._log_file.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def events(self, message):
        return [event for event in self.log() if event["message"] == message]

    def predict(self, image=SAMPLES[0], **options):
        response = self.post("/predict", content=image, params=options)
        assert response.status_code == 200, response.text
        return response.json()["predictions"][0]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def connect(self, path, framing):
        """A connection on which the head of a POST has been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        key = f"X-API-Key: {self._key}\r\n" if self._key else ""
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: test\r\n{key}{framing}\r\n\r\n".encode())
        return connection

    def send(self, body, path="/predict"):
        connection = self.connect(path, f"Content-Length: {len(body)}")
        connection.sendall(body)
        return connection

    def endless_request(self):
        """Runs until its connection is closed, on a server started with `NO_SAMPLE_LIMIT`."""
        return self.send(SAMPLES[0], "/predict?method=mc-900000000")


NO_SAMPLE_LIMIT = ("--max-samples", "900000000")


@contextmanager
def serving(*flags, key=None, threads=1, fault=None, **variables):
    """`fault` is Python that runs first in each of the server's processes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AP2_")}
    environment |= variables | ({"AP2_API_KEY": key} if key else {})
    environment |= {"AP2_THREADS": str(threads)} if threads else {}
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        if fault:
            (Path(folder) / "sitecustomize.py").write_text(textwrap.dedent(fault))
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        command = [*AP2, "serve", "--port", "0", "--device", "cpu", *map(str, flags)]
        process = subprocess.Popen(command, stderr=log, env=environment)
        try:
            server = Server(process, Path(log.name), key)
            yield server
            server.client.close()
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
