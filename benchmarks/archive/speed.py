"""How fast `ap2 predict --out` is, and how it grows: `make bench-archive`. It exits 1 if a limit is broken."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
from PIL import Image

from ap2serve.backend.devices import usable_cores
from ap2serve.bundle.files import resolve
from benchmarks.archive.scoring import AP2
from benchmarks.limits import Limits
from tests.cluster.loopback import isolate, ray_cluster

PARTS = ("small", "photos", "growth", "ray")
LEAST_SHARE = 0.7  # of `ap2 bench` for the local job, and of the local job for Ray
LEAST_BUSY = 0.85  # of the cores, start-up included
MOST_GROWTH = 1.15  # in the time for an image, and in memory


class Run(NamedTuple):
    wall_s: float
    processor_s: float
    peak_mb: float
    steady_rate: float  # images a second, once the first parts are written


def jpegs(folder, count, size, distinct):
    """Hard links to a few grainy pictures, a thousand to a folder."""
    random, samples = np.random.default_rng(0), sorted(resolve("fashion-mnist").glob("sample-*"))
    for index in range(count):
        path = f"{folder}/{index // 1000:03}/{index % 1000:03}.jpg"
        if index % 1000 == 0:
            Path(path).parent.mkdir(parents=True)
        if index >= distinct:
            os.link(f"{folder}/000/{index % distinct:03}.jpg", path)
            continue
        with Image.open(samples[index % len(samples)]) as sample:
            levels = np.asarray(sample.convert("RGB").resize(size)) // 8 * 7
        Image.fromarray(levels + random.integers(24, size=levels.shape, dtype=np.uint8)).save(
            path, quality=90
        )
    return folder


def children_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def score(folder, out, *flags):
    start, used, peak = time.perf_counter(), children_s(), 0
    with psutil.Popen([*AP2, "predict", folder, "--out", out, *flags], stdout=sys.stderr) as run:
        while run.poll() is None:  # getrusage's peak would count this process's memory too
            peak = max(peak, run.memory_info().rss)
            time.sleep(0.05)
    wall_s = time.perf_counter() - start
    if run.returncode:
        raise click.ClickException("ap2 predict failed.")
    parts = sorted((part.stat().st_mtime, pq.read_metadata(part).num_rows) for part in out.glob("part-*"))
    first = min(usable_cores(), len(parts)) - 1
    steady_rate = sum(rows for _, rows in parts[first + 1 :]) / max(parts[-1][0] - parts[first][0], 1e-9)
    return Run(wall_s, children_s() - used, peak / 1e6, steady_rate)


class Checks(Limits):
    def small(self, local, count):
        command = [
            *AP2,
            "bench",
            "--model",
            "cifar10",
            "--methods",
            "ap2",
            "--batch",
            "32",
            "--rounds",
            "100",
        ]
        results = json.loads(subprocess.check_output([*command, "--format", "json"]))["results"]
        bench, steady, rate = results[-1]["images_per_s"], local.steady_rate, count / local.wall_s
        print(f"Small JPEGs once started: {steady:.0f} a second, {steady / bench:.0%} of ap2 bench")
        text = (
            f"Small JPEGs with start-up: {rate:.0f} a second, {rate / bench:.0%} of ap2 bench's {bench:.0f}"
        )
        self.check(text, rate >= LEAST_SHARE * bench)

    def photos(self, work, count):
        folder = jpegs(work / "photos", count, (4032, 3024), 2)
        run = score(folder, work / "photos.parquet", "--model", "cifar10")
        busy, size = run.processor_s / run.wall_s, (folder / "000/000.jpg").stat().st_size / 1e6
        text = f"Photos of {size:.1f} MB: {count / run.wall_s:.1f} a second, with {busy:.2f} cores busy"
        self.check(text, busy >= LEAST_BUSY * usable_cores())

    def growth(self, work, most):
        runs = []
        for count in (most // 10, most):
            folder = jpegs(work / str(count), count, (28, 28), 100)
            runs.append(
                run := score(folder, work / f"{count}.parquet", "--model", "mnist", "--method", "ap1")
            )
            print(
                f"{count:,} files: {run.wall_s:.1f} s, {run.processor_s:.1f} s of CPU, {run.peak_mb:.0f} MB"
            )
        longer, larger = runs[1].wall_s / runs[0].wall_s, runs[1].peak_mb / runs[0].peak_mb
        self.check(f"Ten times the files take {longer:.1f} times as long", longer <= 10 * MOST_GROWTH)
        self.check(f"They take {larger:.2f} times the memory", larger <= MOST_GROWTH)

    def ray(self, work, local):
        with ray_cluster(usable_cores()) as cluster:
            run = score(work / "small", work / "ray.parquet", "--model", "cifar10", "--ray", cluster.address)
        share = run.steady_rate / local.steady_rate
        print(f"Ray took {run.wall_s:.0f} s in all, and one machine {local.wall_s:.0f} s")
        text = f"Ray: {run.steady_rate:.0f} a second once started, {share:.0%} of the local {local.steady_rate:.0f}"
        self.check(text, share >= LEAST_SHARE)
        ours, rays = (
            pd.read_parquet(work / f"{name}.parquet").sort_values("name") for name in ("small", "ray")
        )
        same = all(ours[column].tolist() == rays[column].tolist() for column in ("name", "label"))
        gap = np.abs(np.stack(ours["probabilities"]) - np.stack(rays["probabilities"])).max()
        self.check(f"The same names and labels, and probabilities within {gap:.0e}", same and gap <= 1e-5)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--images", default=50_000, help="Small JPEGs.")
@click.option("--photos", default=300, help="Those of 12 megapixels.")
@click.option("--most", default=500_000, help="Files in the larger run of `growth`.")
def main(parts, images, photos, most):
    parts, checks = parts or PARTS, Checks()
    with tempfile.TemporaryDirectory() as name:
        isolate(work := Path(name))
        if {"small", "ray"} & set(parts):
            folder = jpegs(work / "small", images, (32, 32), 100)
            local = score(folder, work / "small.parquet", "--model", "cifar10")
        if "small" in parts:
            checks.small(local, images)
        if "ray" in parts:
            checks.ray(work, local)
        if "photos" in parts:
            checks.photos(work, photos)
        if "growth" in parts:
            checks.growth(work, most)
    checks.exit()


if __name__ == "__main__":
    main()
