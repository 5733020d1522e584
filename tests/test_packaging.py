"""Installed outside the checkout, `ap2 serve` answers.

The first test borrows this environment's dependencies. The others download their own into fresh
environments, so they run only under `make test-installs`.
"""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv
import zipfile
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[1]
SAMPLES = sorted(ROOT.glob("model_zoo/pretrained/fashion-mnist/*/sample-*"))
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("AP2_", "PYTHON"))}
ENVIRONMENT["AP2_BUILD_CUDA"] = "0"


def call(*command, cwd=None, **environment):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A clean copy, so that nothing built in the checkout gets in and nothing is built there."""
    copy = tmp_path_factory.mktemp("source")
    built = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    for folder in ("service", "model_zoo"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=built)
    for pattern in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICEN[CS]E*"):
        for file in ROOT.glob(pattern):
            shutil.copy(file, copy)
    return copy


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """An sdist, and the wheel built from it."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


def install(folder, *arguments, **environment):
    venv.create(folder, symlinks=True)
    call(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *arguments, **environment)


def serve_once(folder):
    """Starts the installed server, checks a prediction and the page, and returns what it logged."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = folder / "server.log"
    command = [folder / "bin/ap2", "serve", "--port", str(port), "--threads", "1"]
    with (
        log.open("w") as output,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        server = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 60
            while not is_ready(client):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            (prediction,) = client.post("/predict", content=SAMPLES[0].read_bytes()).json()["predictions"]
            assert sum(prediction["probabilities"]) == pytest.approx(1, abs=1e-4)
            assert max(prediction["variances"]) > 0
            assert "<html" in client.get("/").text
        finally:
            server.terminate()
            server.wait(30)
    return log.read_text()


def is_ready(client):
    try:
        return client.get("/readyz").status_code == 200
    except httpx.TransportError:
        return False


def test_the_wheel_is_whole_and_serves(dist, tmp_path):
    names = set(zipfile.ZipFile(dist["wheel"]).namelist())
    for package, folder in {"ap2serve": "service/ap2serve", "ap2zoo": "model_zoo/ap2zoo"}.items():
        files = (path for path in (ROOT / folder).rglob("*.*") if path.suffix not in (".pyc", ".so"))
        assert {f"{package}/{path.relative_to(ROOT / folder)}" for path in files} <= names
    zoo = ROOT / "model_zoo/pretrained"
    models = {f"ap2models/{path.relative_to(zoo)}" for path in zoo.rglob("*.*") if path.suffix != ".pyc"}
    assert {name for name in names if name.startswith("ap2models/")} == models

    install(tmp_path, "--no-deps", "--no-index", dist["wheel"])
    # A folder named in a .pth file has its own .pth files ignored, the editable install's among them.
    site_packages = next(tmp_path.glob("lib/python*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert "The native kernels" not in serve_once(tmp_path)


@pytest.mark.skipif(not os.environ.get("TEST_INSTALLS"), reason="run by `make test-installs`")
@pytest.mark.parametrize("origin", ["wheel", "sdist", "git", "sdist without a compiler"])
def test_a_fresh_install_serves(dist, tmp_path, origin):
    url = f"git+file://localhost{ROOT}" if origin == "git" else dist[origin.split()[0]].as_uri()
    compilers = dict.fromkeys(["CC", "CXX"], "no-such-compiler") if "without" in origin else {}
    if compilers:  # or pip could reuse the wheel that it built with one
        url = Path(shutil.copy(dist["sdist"], tmp_path)).as_uri()
    install(tmp_path, f"ap2serve[cpu] @ {url}", **compilers)
    assert not list(tmp_path.glob("lib/python*/site-packages/torch"))
    assert ("The native kernels were not built" in serve_once(tmp_path)) == bool(compilers)
