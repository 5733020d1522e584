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
    servers.mlserver: grid("workers threads batch wait_ms", (2, 1, 0, 0), (2, 1, 4, 5)),
}


@click.command()
@click.option("--model", required=True, help="A bundle's folder.")
@click.option(
    "--photo", required=True, type=Path, help="It is saved again, at 500 pixels and at 12 megapixels."
)
@click.option("--peers", default=".venv-peers", type=Path, help="The peers' environment.")
@click.option("--connections", default=8)
@click.option("--seconds", default=12, help="For each server and picture.")
def main(model, photo, peers, connections, seconds):
    with Image.open(photo) as picture:
        small, large = (jpeg(picture.convert("RGB"), size) for size in (SMALL, PHONE))
    print_hardware()
    print(
        f"Requests a second, and the server's processor time for each. {len(small)} and {len(large)} bytes.\n"
    )
    print_header("server", "settings", "500 pixels", "12 megapixels", "12 megapixels, reduced")
    with ExitStack() as stack:
        entrants = [(server, settings) for server, some in CANDIDATES.items() for settings in some]
        bundle, loads = open_bundle(resolve(model)), []
        for entrant in entrants:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            loads.append(
                stack.enter_context(Contest(peers.absolute(), folder, bundle, small).started(*entrant))
            )
        # The servers are close on small pictures, so they take turns, and the machine's drift hits all alike.
        turns = np.mean([[load(connections, seconds // 3) for load in loads] for _ in range(3)], axis=0)
        for (server, settings), load, on_small in zip(entrants, loads, turns, strict=True):
            results = [on_small, load(connections, seconds, large)]
            if server is not servers.ap2serve:
                results.append(load(connections, seconds, large, reduced=True))
            cells = (f"{rate:.1f} ({cpu_ms:.0f} ms)" for rate, _, _, cpu_ms in results)
            print_row(server.__name__, described(settings) or "defaults", *cells)


if __name__ == "__main__":
    main()
