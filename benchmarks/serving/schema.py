"""Runs schemathesis against the OpenAPI document of a server that it starts on loopback."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.serve.helpers import serving

# Left out: the checks that every request within the schema succeeds (random bytes are no image), and that
# every other one fails (the server forgives letter case, spaces and a wrong Content-Type).
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"

if __name__ == "__main__":
    with serving("--max-samples", 200) as server, tempfile.TemporaryDirectory() as scratch:
        schemathesis = Path(sys.executable).with_name("schemathesis")
        command = [schemathesis, "run", f"{server.url}/openapi.json", "--checks", CHECKS, "--seed", "1"]
        status = subprocess.call([*command, "--generation-database", "none", *sys.argv[1:]], cwd=scratch)
        failures = server.metric("ap2_requests_total", status="500")
        print(f"{server.metric('ap2_requests_total'):.0f} requests, {failures:.0f} with status 500")
    sys.exit(status or int(failures > 0))
