"""A small image and the probes behind a burst of 200 phone photos, on loopback."""

import asyncio
import http.client
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import click
import uvloop
from PIL import Image

from benchmarks.photos import PHONE, jpeg
from benchmarks.serving.load import milliseconds
from benchmarks.speed.report import print_hardware, print_header, print_row, verdict
from tests.serve.helpers import serving

PHOTOS = 200
SHORT_DEADLINE_S = 3


async def post(port, photo, timeout_s):
    """The status, and the seconds until it came."""
    began = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = (
        f"POST /predict HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(photo)}\r\nX-Timeout-S: {timeout_s}"
    )
    writer.writelines((f"{head}\r\n\r\n".encode(), photo))
    status = int((await reader.readline()).split()[1])
    writer.transport.abort()
    return status, time.perf_counter() - began


def burst(port, photo, timeout_s):
    async def all_at_once():
        return await asyncio.gather(*(post(port, photo, timeout_s) for _ in range(PHOTOS)))

    return uvloop.run(all_at_once())


def timed(port, *request):
    began, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", port, timeout=70)
    connection.request(*request)
    assert connection.getresponse().status == 200
    connection.close()
    return time.perf_counter() - began


def spread(seconds):
    figures = (milliseconds(seconds, percentile) for percentile in (50, 99, 100))
    return "p50 {:.0f} ms, p99 {:.0f} ms, most {:.0f} ms, of {}".format(*figures, len(seconds))


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--model", required=True, help="A bundle's folder.")
@click.option(
    "--photo", required=True, type=Path, help="It is saved again, at 12 megapixels and as a thumbnail."
)
@click.option("--bursts", default=2)
@click.argument("flags", nargs=-1)
def main(model, photo, bursts, flags):
    """Exits with 1 if a target is missed. FLAGS go to `ap2 serve`."""
    with Image.open(photo) as picture:
        large, small = (jpeg(picture.convert("RGB"), size) for size in (PHONE, (224, 168)))
    print_hardware()
    small_s, probe_s, outcomes = [], [], []
    with serving("--models", model, *flags, threads=None) as server, ProcessPoolExecutor(1) as pool:

        def repeat(running, seconds, *request):
            while not running.done():
                seconds.append(timed(server.port, *request))
                time.sleep(0.05)

        server.predict(small)
        for _ in range(bursts):
            running = pool.submit(burst, server.port, large, 60)
            with ThreadPoolExecutor(1) as thread:
                probing = thread.submit(repeat, running, probe_s, "GET", "/healthz")
                repeat(running, small_s, "POST", "/predict", small)
                probing.result()
            outcomes += running.result()
        hasty = pool.submit(burst, server.port, large, SHORT_DEADLINE_S).result()
    met = [milliseconds(small_s, 99) <= 300, milliseconds(probe_s, 99) <= 100]
    print_header("what", "measured", "target", "")
    print_row(f"An image of {len(small) / 1e3:.0f} KB", spread(small_s), "p99 300 ms", verdict(met[0]))
    print_row("/healthz", spread(probe_s), "p99 100 ms", verdict(met[1]))
    for name, replies in (("Photos", outcomes), (f"With a deadline of {SHORT_DEADLINE_S} s", hasty)):
        for status in sorted({status for status, _ in replies}):
            waits = [seconds for found, seconds in replies if found == status]
            print_row(f"{name}, {len(large) / 1e6:.1f} MB each: status {status}", spread(waits), "", "")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
