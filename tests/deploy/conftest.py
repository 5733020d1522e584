from contextlib import closing

import pytest

from tests.deploy.cluster import api_server
from tests.deploy.containers import built_image
from tests.serve.conftest import expected, predictor  # noqa: F401


@pytest.fixture(scope="module")
def image():
    with closing(built_image()) as built:
        yield built


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as running:
        yield running
