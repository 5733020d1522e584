"""What the server's own HTTP code saves, in processor time for each request. Linux only: it reads /proc.

One process takes turns with and without each part, so that a busy machine affects all of them alike.
"""

import os
import signal
import statistics
from collections import defaultdict
from pathlib import Path

import click
import uvloop

from ap2serve import Predictor
from benchmarks.serving.traffic import Traffic
from benchmarks.speed.report import print_hardware, print_header, print_row
from tests.serve.helpers import SAMPLES, serving

WITHOUT = ["nothing", "the shortcut", "our protocol"]
SWITCHES = f"""
    import signal
    from uvicorn.protocols.http.h11_impl import H11Protocol
    from ap2serve.http import middleware, protocol, server
    shortcut, without = middleware.SHORTCUT, None
    def switch(number, frame):
        global without
        without = {WITHOUT}[number - signal.SIGRTMIN]
        middleware.SHORTCUT = None if without == "the shortcut" else shortcut
    for place in range({len(WITHOUT)}):
        signal.signal(signal.SIGRTMIN + place, switch)
    server.HttpProtocol = lambda **given: (H11Protocol if without == "our protocol" else protocol.HttpProtocol)(**given)
"""


def processor_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


async def milliseconds_a_request(server, cases, connections, seconds):
    traffic = await Traffic(server.port, cases).open(connections)
    before = processor_ticks(server.process.pid)
    await traffic.as_fast_as_answered(seconds)
    assert set(+traffic.outcomes) == {200}, traffic.outcomes
    return (processor_ticks(server.process.pid) - before) / os.sysconf("SC_CLK_TCK") * 1000 / traffic.sent


@click.command()
@click.option("--photo", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--rounds", default=20)
@click.option("--seconds", default=0.6, help="The length of a turn.")
def main(photo, rounds, seconds):
    print_hardware()
    print_header("image", "without", "median ms a request", "median ratio in a round")
    with serving(fault=SWITCHES) as server:
        for name, image, connections in [("28×28", SAMPLES[0], 64), (photo.name, photo.read_bytes(), 8)]:
            cases = [(image, Predictor.load(threads=1).predict(image).predictions[0].probabilities)]
            times = defaultdict(list)
            for _ in range(rounds):
                for place, part in enumerate(WITHOUT):
                    server.process.send_signal(signal.SIGRTMIN + place)
                    server.get("/healthz")  # by now the signal has been handled
                    times[part].append(
                        uvloop.run(milliseconds_a_request(server, cases, connections, seconds))
                    )
            for part, some in times.items():
                ratio = statistics.median(a / b for a, b in zip(some, times["nothing"], strict=True))
                print_row(name, part, f"{statistics.median(some):.2f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
