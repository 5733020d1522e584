"""A Ray cluster and an S3 server that listen on 127.0.0.1 and contact nothing else."""

import logging
import os
import sys
from contextlib import contextmanager
from pathlib import Path


def isolate(home):
    """Must come before Ray is imported. Every process started later inherits it."""
    assert "ray" not in sys.modules
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "RAY_")) or name.lower().endswith("_proxy")
    ]:
        del os.environ[name]
    # Even with its reports off, Ray asks the clouds' metadata servers where it is, unless this file tells it.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        ORT_DISABLE_TELEMETRY="1",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="nowhere",  # or Ray would still report that its reports are off
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # binds to loopback, and seeks no route to 8.8.8.8
        AWS_EC2_METADATA_DISABLED="true",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ACCESS_KEY_ID="made-up",
        AWS_SECRET_ACCESS_KEY="made-up",
    )


@contextmanager
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # a line for each request would bury a failure
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    # With an endpoint, Arrow does not ask AWS for a bucket's region.
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    try:
        yield
    finally:
        server.stop()


NODE = {
    "node_ip_address": "127.0.0.1",
    "resources": {"TPU": 0},  # or a machine with TPUs would ask Google's metadata server about them
    "include_log_monitor": False,
    "dashboard_agent_listen_port": 0,
}


@contextmanager
def ray_cluster(cpus):
    """One node, to which more can be added with `NODE`. It ends only its own processes."""
    from ray.cluster_utils import Cluster

    cluster = Cluster(enable_token_auth=False)
    try:
        cluster.add_node(num_cpus=cpus, include_dashboard=False, no_monitor=True, **NODE)
        yield cluster
    finally:
        cluster.shutdown()
