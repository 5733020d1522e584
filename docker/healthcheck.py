"""Exits with 0 if the server in this container is ready. It spares the image an HTTP client."""

import os
import sys
from http.client import HTTPConnection

host = os.environ["AP2_HOST"]
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
connection = HTTPConnection(host, int(os.environ["AP2_PORT"]))
try:
    connection.request("GET", "/readyz")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"No answer on {host} port {connection.port}: {error}")
sys.exit(0 if status == 200 else f"/readyz gave {status}")
