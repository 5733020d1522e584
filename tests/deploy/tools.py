"""Finding and running the outside programs that these checks use. All of them stay on loopback."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from tests.serve.helpers import eventually

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/chart"
EVERYTHING = {
    "apiKeySecret": "keys",
    "models": {"volume": {"persistentVolumeClaim": {"claimName": "bundles"}}, "subPath": "live"},
    "autoscaling": {"enabled": True},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
}


def program(name):
    return shutil.which(name) or pytest.fail(
        f"{name} is not on PATH. docs/architecture.md says where to get it.", pytrace=False
    )


def attempt(name, *arguments, **settings):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **settings)


def run(name, *arguments, **settings):
    done = attempt(name, *arguments, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@contextmanager
def daemon(folder, name, *arguments, ready, **client_settings):
    """Runs a program, from when the URL `ready` gives 200."""
    log = folder / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen([program(name), *map(str, arguments)], stdout=output, stderr=output)

    def answers():
        assert process.poll() is None, log.read_text()[-3000:]
        try:
            return client.get(ready).is_success
        except httpx.TransportError:
            return False

    try:
        with httpx.Client(trust_env=False, **client_settings) as client:
            eventually(answers, timeout_s=120)
        yield
    finally:
        process.terminate()
        try:
            process.wait(90)
        finally:
            process.kill()


def template(values, *flags):
    arguments = ["template", "shop", CHART, "--namespace=models", *flags, "--values=-"]
    return attempt("helm", *arguments, input=yaml.safe_dump(values))


def rendered(values, *flags):
    """The objects of the release `shop` in the namespace `models`, by kind."""
    done = template(values, *flags)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}
