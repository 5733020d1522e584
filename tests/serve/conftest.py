import pytest

from ap2serve import Predictor
from tests.serve.helpers import NO_SAMPLE_LIMIT, SAMPLES, serving


@pytest.fixture(scope="session")
def server():
    """The built-in model with default settings."""
    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def strict_server():
    """With API keys and small limits, some of them set through the environment."""
    flags = ("--max-queue", 4, "--max-images", 3, "--max-megapixels", 1, *NO_SAMPLE_LIMIT)
    with serving(*flags, "--api-key", "first,second", key="second", AP2_MAX_BODY_MB="0.5") as running:
        yield running


@pytest.fixture(scope="session")
def predictor():
    return Predictor.load("fashion-mnist", device="cpu", threads=1)


@pytest.fixture(scope="session")
def expected(predictor):
    """Each sample's prediction, made alone and with no server."""
    return [predictor.predict(sample).predictions[0].model_dump() for sample in SAMPLES]
