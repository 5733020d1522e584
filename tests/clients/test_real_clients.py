"""`make test-clients`. KServe's and MLServer's packages cannot share an environment, with us or each other."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ap2serve import Predictor
from ap2serve.images.loading import load_picture
from ap2serve.tasks import open_bundle
from tests.serve.helpers import BUNDLE, SAMPLE_FILES, serving

pytestmark = pytest.mark.skipif("CLIENT_ENVIRONMENTS" not in os.environ, reason="run by make test-clients")

HERE, IMAGE = Path(__file__).parent, SAMPLE_FILES[0]
# No proxy, no telemetry, and no look for a cloud's metadata.
VARIABLES = {"OTEL_SDK_DISABLED": "true", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}


@pytest.fixture(scope="module")
def url():
    with serving() as server:
        yield server.url


def assert_right(found, count):
    right = Predictor.load(threads=1).predict(IMAGE).predictions[0].probabilities
    np.testing.assert_allclose(found, [right] * count, atol=1e-5)


@pytest.mark.parametrize(("package", "ways"), [("kserve", 4), ("mlserver", 3)])
def test_a_python_client(url, tmp_path, package, ways):
    preprocessing = open_bundle(BUNDLE).manifest.preprocessing
    np.save(tmp_path / "tensor.npy", preprocessing.normalise(load_picture(IMAGE, preprocessing).pixels[None]))
    python = Path(os.environ["CLIENT_ENVIRONMENTS"] + package).absolute() / "bin/python"
    command = [python, HERE / f"with_{package}.py", url, IMAGE, "tensor.npy"]
    assert_right(json.loads(subprocess.check_output(command, cwd=tmp_path, env=VARIABLES, timeout=120)), ways)


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_default_client(url):
    replies = subprocess.check_output(["java", HERE / "Predict.java", url, IMAGE], timeout=120).splitlines()
    assert_right([json.loads(reply)["predictions"][0]["probabilities"] for reply in replies], 2)
