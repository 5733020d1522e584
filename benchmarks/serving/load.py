"""The server's start, capacity, overload and fairness, on loopback. Linux only: it reads /proc."""

import asyncio
import http.client
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
import uvloop

from ap2serve import Predictor
from benchmarks.serving.traffic import Traffic
from benchmarks.speed.report import print_hardware, print_header, print_row, verdict
from tests.serve.helpers import SAMPLES, serving

OVERLOAD = 4
CONNECTIONS = 2000


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def milliseconds(seconds, percentile):
    return float(np.percentile(seconds, percentile) * 1000)


def probe(port, pid, seconds):
    """/healthz on a new connection each time, as a kubelet asks. Runs in a process of its own."""
    latencies, memory, end = [], [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", "/healthz")
        assert connection.getresponse().status == 200
        connection.close()
        latencies.append(time.perf_counter() - start)
        memory.append(resident_mb(pid))
        time.sleep(0.05)
    return latencies, memory


def cases(**options):
    predictions = Predictor.load(threads=1).predict(SAMPLES, **options).predictions
    return [(image, prediction.probabilities) for image, prediction in zip(SAMPLES, predictions, strict=True)]


def start_up(flags):
    seconds, sizes = [], []
    for _ in range(3):
        start = time.perf_counter()
        with serving(*flags, threads=None) as server:
            server.get("/readyz").raise_for_status()
            seconds.append(time.perf_counter() - start)
            sizes.append(resident_mb(server.process.pid))
    yield "Ready after, slowest of 3", f"{max(seconds):.1f} s", "3 s", max(seconds) <= 3
    yield "Memory when idle", f"{max(sizes):.0f} MB", "250 MB", max(sizes) <= 250


def spread(traffic):
    return (
        f"p50 {milliseconds(traffic.latencies, 50):.1f} ms, p99 {milliseconds(traffic.latencies, 99):.1f} ms"
    )


async def under_load(server, seconds, short_s):
    plain, sampled = cases(), cases(method="mc-1000", seed=1)

    alone = await Traffic(server.port, plain).open(1)
    await alone.at_rate(100, short_s / 2)
    yield "One client", spread(alone), "", None

    full = await Traffic(server.port, plain).open(128)
    await full.as_fast_as_answered(short_s)
    capacity = full.outcomes[200] / short_s
    yield "Capacity, 128 connections", f"{capacity:.0f} requests/s, {spread(full)}", "", None

    quick = await Traffic(server.port, plain).open(64)
    slow = await Traffic(server.port, sampled, "?method=mc-1000&seed=1").open(8)
    await asyncio.gather(quick.at_rate(200, short_s), slow.as_fast_as_answered(short_s))
    fair = milliseconds(quick.latencies, 99) < 100 and set(+(quick.outcomes + slow.outcomes)) == {200}
    yield "ap2 at 200/s beside 8 clients of mc-1000", spread(quick), "p99 100 ms", fair

    flood = await Traffic(server.port, plain).open(CONNECTIONS)
    with ProcessPoolExecutor(1) as pool:
        probing = pool.submit(probe, server.port, server.process.pid, seconds)
        await flood.at_rate(OVERLOAD * capacity, seconds)
        latencies, memory = probing.result()
    offered, outcomes = flood.sent / seconds, flood.outcomes
    reached = offered >= 0.99 * OVERLOAD * capacity
    yield (
        f"Overload for {seconds:g} s",
        f"{offered:.0f} requests/s, {offered / capacity:.1f} × capacity",
        "4 ×",
        reached,
    )
    yield "Answered", f"{outcomes[200] / seconds:.0f} requests/s, {spread(flood)}", "", None
    failed = flood.sent - outcomes[200] - outcomes[503]
    yield "Wrong, lost, or neither 200 nor 503", f"{failed} of {flood.sent}", "0", failed == 0
    p99 = milliseconds(latencies, 99)
    yield (
        "/healthz meanwhile",
        f"p50 {milliseconds(latencies, 50):.0f} ms, p99 {p99:.0f} ms",
        "p99 100 ms",
        p99 <= 100,
    )
    _, early, *_, late = (part.mean() for part in np.array_split(memory, 10))
    yield "Memory, second and last tenth", f"{early:.0f} MB, {late:.0f} MB", "within 2%", late <= 1.02 * early


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--seconds", type=click.FloatRange(2, 3600), default=300, help="How long the overload lasts.")
@click.argument("flags", nargs=-1)
def main(seconds, flags):
    """Exits with 1 if a target is missed. FLAGS go to `ap2 serve`."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2 * CONNECTIONS), most_files))
    print_hardware()
    print_header("what", "measured", "target", "")
    verdicts = []

    def report(what, measured, target, met):
        print_row(what, measured, target, "" if met is None else verdict(met))
        verdicts.append(met is None or met)

    async def run():
        with serving(*flags, threads=None) as server:
            async for row in under_load(server, seconds, min(seconds / 2, 10)):
                report(*row)

    for row in start_up(flags):
        report(*row)
    uvloop.run(run())
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
