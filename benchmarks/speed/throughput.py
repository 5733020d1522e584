"""Requests a second over HTTP: our ap2 against the plain network behind LitServe and MLServer. Needs wrk.

Every server gets one base64 PNG in each JSON request, and runs without an access log. Short trials choose
each one's settings; then the winners take turns.
"""

import base64
import json
import os
import signal
import statistics
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import onnx

from ap2serve import Predictor
from benchmarks.speed import servers
from benchmarks.speed.bundles import open_bundle
from benchmarks.speed.report import print_hardware, print_header, print_row


def grid(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


CANDIDATES = {
    servers.ap2serve: grid("workers threads", (1, 2), (1, 1), (2, 1)),
    servers.litserve: grid(
        "fronts workers threads batch wait_ms fast_queue",
        *[(1, 1, 1, 16, 2, False), (1, 1, 1, 16, 2, True), (1, 1, 1, 32, 10, True), (1, 1, 2, 32, 2, True)],
        *[
            (1, 2, 1, 16, 2, True),
            (2, 2, 1, 16, 10, True),
            (2, 2, 1, 16, 10, False),
            (1, 1, 1, 32, 20, False),
        ],
    ),
    servers.mlserver: grid(
        "workers threads batch wait_ms",
        *[(0, 1, 16, 2), (0, 2, 32, 10), (1, 1, 16, 10), (1, 1, 32, 10), (1, 2, 32, 10), (2, 1, 16, 10)],
    ),
}
WRK_SCRIPT = """
wrk.method, wrk.headers["Content-Type"], wrk.body = "POST", "application/json", [==[BODY]==]
function done(summary, latency)
  local errors = summary.errors
  print(string.format("[%d, %f, %f, %f, %d]", summary.requests, summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


class Result(NamedTuple):
    rate: float
    p50_ms: float
    p99_ms: float
    cpu_ms: float  # of the server, for each answer


class Contest:
    def __init__(self, peers, folder, bundle, picture):
        self.peers, self.folder, self.bundle, self.picture = peers, folder, bundle, picture
        plain = onnx.utils.Extractor(bundle.graph("ap1")).extract_model(
            ["input", "temperature"], ["probabilities"]
        )
        onnx.save(plain, folder / "plain.onnx")
        (folder / "preprocessing.json").write_text(bundle.manifest.preprocessing.model_dump_json())
        reply = Predictor.load(bundle.path).predict([picture], method="ap1", calibration="none")
        self.plain_probabilities = reply.predictions[0].probabilities

    @contextmanager
    def started(self, server, settings):
        """Gives a function that loads the server, once its answer is checked and every worker is warm."""

        def load(connections, seconds, picture=self.picture, reduced=False):
            body = launch.body(base64.b64encode(picture).decode(), reduced)
            (self.folder / "wrk.lua").write_text(WRK_SCRIPT.replace("BODY", json.dumps(body)))
            os.killpg(pid, signal.SIGCONT)
            before = servers.cpu_seconds(pid)
            count, *figures = self._wrk(url, connections, seconds)
            cpu_ms = (servers.cpu_seconds(pid) - before) * 1000 / count
            for _ in range(4):  # these wait behind what wrk left in the workers' queues
                assert servers.answer(url, body)
            # An idle peer may poll, on a core that the next server needs. Ours would take a long stop for a fault.
            if server is not servers.ap2serve:
                os.killpg(pid, signal.SIGSTOP)
            return Result(*figures, cpu_ms)

        port, ours = servers.free_port(), {"models": self.bundle.path.absolute()}
        launch = server(
            self.peers, self.folder, port, settings | ours if server is servers.ap2serve else settings
        )
        with servers.running(launch, port, self.folder, base64.b64encode(self.picture).decode()) as (
            url,
            reply,
            pid,
        ):
            self._check(server, reply)
            load(8, 2)
            yield load

    def trial(self, server, settings, connections, seconds):
        """Requests a second, p50 and p99."""
        with self.started(server, settings) as load:
            return load(connections, seconds)[:3]

    def _check(self, server, reply):
        if server is servers.ap2serve:
            assert reply["predictions"][0]["variances"]
        else:
            found = reply["probabilities"] if server is servers.litserve else reply["outputs"][0]["data"]
            np.testing.assert_allclose(found, self.plain_probabilities, atol=1e-4)

    def _wrk(self, url, connections, seconds):
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s", "-s", "wrk.lua", url]
        output = subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout
        *figures, errors = json.loads(output.splitlines()[-1])
        assert errors == 0, output
        return figures


def described(settings):
    return ", ".join(f"{name} {value}" for name, value in settings.items())


@click.command()
@click.option("--peers", default=".venv-peers", type=Path, help="The peers' environment.")
@click.option("--connections", default=64)
@click.option("--rounds", default=3)
@click.option("--seconds", default=5)
def main(peers, connections, rounds, seconds):
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        bundle = open_bundle("built-in")
        contest = Contest(peers.absolute(), Path(folder), bundle, next(iter(bundle.samples().values())))

        def rate(server, settings):
            found = contest.trial(server, settings, connections, 2)[0]
            click.echo(f"{server.__name__}, {described(settings)}: {found:.0f} requests/s", err=True)
            return found

        entrants = [(servers.ap2serve, {})]  # as it starts with no options
        for server, candidates in CANDIDATES.items():
            entrants.append((server, max(candidates, key=partial(rate, server))))
        results = [
            [contest.trial(*entrant, connections, seconds) for entrant in entrants] for _ in range(rounds)
        ]
    print_header("server", "settings", "requests/s", "p50 ms", "p99 ms")
    for (server, settings), trials in zip(entrants, zip(*results, strict=True), strict=True):
        medians = (f"{statistics.median(figures):.0f}" for figures in zip(*trials, strict=True))
        print_row(server.__name__, described(settings) or "defaults", *medians)


if __name__ == "__main__":
    main()
