import os

import pytest

from ap2serve.review.store import Store
from tests.serve.review.stores import postgresql_programs, running_postgresql


@pytest.fixture(scope="session")
def postgresql():
    if not postgresql_programs() and not os.environ.get("AP2_REQUIRE_POSTGRESQL"):
        pytest.skip("PostgreSQL is not installed")
    with running_postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "review 100%?.db")
    return request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def store(location):
    with Store(location, create=True) as opened:
        yield opened
