import os
import tempfile

import pytest

from tests.cluster.loopback import isolate, ray_cluster, s3_server

HOME = tempfile.TemporaryDirectory()
isolate(HOME.name)


def pytest_unconfigure():
    HOME.cleanup()


@pytest.fixture(scope="session")
def s3():
    import boto3

    with s3_server():
        client = boto3.client("s3")
        client.create_bucket(Bucket="archive")
        yield client


@pytest.fixture(scope="session")
def cluster(s3):
    """After the S3 server, whose address the nodes inherit."""
    with ray_cluster(cpus=2) as cluster:
        os.environ["RAY_ADDRESS"] = cluster.address  # what `--ray auto` finds, as under `ray job submit`
        yield cluster
