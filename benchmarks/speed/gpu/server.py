"""A real server on the GPU: its answers against the CPU's, and its requests a second."""

import asyncio
import os
import sys

import click
import numpy as np
from PIL import Image

from ap2serve import Predictor
from benchmarks.serving.traffic import Traffic
from benchmarks.speed.gpu.machine import DEVICE, TOLERANCE, difference, zoo
from benchmarks.speed.report import print_header, print_row, verdict
from tests.serve.helpers import SAMPLES, encoded, serving

REQUESTS = [
    {"method": "ap2"},
    {"method": "ap1"},
    {"method": "mc-100", "seed": 1},
    {"method": "ap2", "calibration": "none"},
    {"method": "ap2", "input_variance": 0.01},
    {"method": "mc-10", "seed": 1, "input_variance": 0.01},
]
FIELDS = ("probabilities", "variances", "logit_means", "logit_variances", "entropy")
STEPS = {name: value for name, value in os.environ.items() if name.startswith("AP2_GPU_")}


@click.group()
def main():
    pass


@main.command()
def parity():
    print_header("model", "kernels", "request", "largest difference from the CPU", f"at most {TOLERANCE}")
    colours = np.random.default_rng(0).integers(256, size=(2, 40, 40, 3), dtype=np.uint8)
    images = [*SAMPLES[:3], *(encoded(Image.fromarray(pixels)) for pixels in colours)]
    uploads = [("file", (f"{index}.png", image)) for index, image in enumerate(images)]
    passed = True
    for name, version in zoo().items():
        on_cpu = Predictor.load(version, device="cpu")
        with serving("--models", version, "--device", DEVICE, **STEPS) as server:
            (loaded,) = server.events("model loaded")
            for options in REQUESTS:
                response = server.post("/predict", files=uploads, params=options)
                error = _largest_difference(response, on_cpu, images, options)
                passed &= (met := error <= TOLERANCE)
                print_row(name, loaded["kernels"], response.url.query.decode(), f"{error:.1e}", verdict(met))
            for event in server.log():
                if event["level"] != "info":  # a setup that fell back gives the right numbers too
                    print(event["message"])
                    passed = False
    sys.exit(not passed)


def _largest_difference(response, on_cpu, images, options):
    if not response.is_success:
        print(response.text)
        return np.inf
    expected = on_cpu.predict(images, **options).model_dump()["predictions"]
    pairs = zip(response.json()["predictions"], expected, strict=True)
    return max(
        difference(one[field], other[field])
        for one, other in pairs
        for field in FIELDS
        if other[field] is not None
    )


@main.command()
@click.option("--seconds", default=4.0)
def requests(seconds):
    """The built-in model in one worker. An answer is wrong if it is over 1e-5 from the same image's, alone."""

    async def load(port, cases, query, clients):
        traffic = await Traffic(port, cases, query).open(clients)
        await traffic.as_fast_as_answered(seconds)
        return traffic

    print_header("request", "clients", "requests a second", "p50 ms", "p99 ms", "wrong or failed")
    failures = 0
    with serving("--device", DEVICE, threads=None, **STEPS) as server:
        for query, clients in (("?method=ap2", 1), ("?method=ap2", 128), ("?method=mc-100&seed=1", 16)):
            replies = (server.post(f"/predict{query}", content=image).json() for image in SAMPLES)
            alone = [reply["predictions"][0]["probabilities"] for reply in replies]
            traffic = asyncio.run(load(server.port, list(zip(SAMPLES, alone, strict=True)), query, clients))
            failures += (failed := traffic.sent - traffic.outcomes[200])
            spread = (
                f"{1000 * value:.2f}" for value in np.percentile(traffic.latencies or [np.nan], [50, 99])
            )
            print_row(query[1:], clients, f"{traffic.outcomes[200] / seconds:,.0f}", *spread, failed)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
