"""Requests a second with a real backbone and real JPEGs: our ap2 against the peers' plain network. Needs wrk.

The peers decode as their examples do, whole, and again at a reduced size as we do.
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
from PIL import Image

from ap2serve.bundle.files import resolve
from ap2serve.tasks import open_bundle
from benchmarks.photos import PHONE, SMALL, jpeg
from benchmarks.speed import servers
from benchmarks.speed.report import print_hardware, print_header, print_row
from benchmarks.speed.throughput import Contest, described, grid

CANDIDATES = {
    servers.ap2serve: [{}, {"workers": 2}],
    servers.litserve: grid("fronts workers threads batch wait_ms fast_queue", (1, 2, 1, 4, 5, True)),
    servers.mlserver: grid("workers threads batch wait_ms", (2, 1, 0, 0), (2, 1, 4, 5), (0, 2, 0, 0)),
}


@click.command()
@click.option("--model", required=True, help="A bundle's folder.")
@click.option("--int8", help="The same network's bundle in int8. Only ap2serve runs it.")
@click.option(
    "--photo", required=True, type=Path, help="It is saved again, at 500 pixels and at 12 megapixels."
)
@click.option("--peers", default=".venv-peers", type=Path, help="The peers' environment.")
@click.option("--connections", default=8)
@click.option("--seconds", default=12, help="For each server and picture.")
@click.option("--small-only", is_flag=True, help="Leaves out the photo of 12 megapixels.")
def main(model, int8, photo, peers, connections, seconds, small_only):
    with Image.open(photo) as picture:
        small, large = (jpeg(picture.convert("RGB"), size) for size in (SMALL, PHONE))
    print_hardware()
    print(
        f"Requests a second, and the server's processor time for each. {len(small)} and {len(large)} bytes.\n"
    )
    sizes = () if small_only else ("12 megapixels", "12 megapixels, reduced")
    print_header("server", "network", "settings", "500 pixels", "against MLServer's best", *sizes)
    entrants = [(model, server, settings) for server, some in CANDIDATES.items() for settings in some]
    entrants += [(int8, servers.ap2serve, settings) for settings in CANDIDATES[servers.ap2serve] if int8]
    with ExitStack() as stack:
        loads = []
        for path, server, settings in entrants:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            contest = Contest(peers.absolute(), folder, open_bundle(resolve(path)), small)
            loads.append(stack.enter_context(contest.started(server, settings)))
        # The servers are close on small pictures, so they take turns, and the machine's drift hits all alike.
        turns = np.mean([[load(connections, seconds // 3) for load in loads] for _ in range(3)], axis=0)
        best = max(turns[[server is servers.mlserver for _, server, _ in entrants], 0])
        for (path, server, settings), load, on_small in zip(entrants, loads, turns, strict=True):
            results = [on_small]
            if not small_only:
                results.append(load(connections, seconds, large))
            if not small_only and server is not servers.ap2serve:
                results.append(load(connections, seconds, large, reduced=True))
            first, *others = (f"{rate:.1f} ({cpu_ms:.0f} ms)" for rate, _, _, cpu_ms in results)
            named = server.__name__, "int8" if path == int8 else "float32", described(settings) or "defaults"
            print_row(*named, first, f"{on_small[0] / best:.2f}", *others)


if __name__ == "__main__":
    main()
