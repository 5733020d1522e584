"""Scoring on Ray Data, which schedules the blocks and repeats those of a lost node.

The rows come back to the driver, which writes them as it would its own. So either kind of run resumes the other.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext
from ray.exceptions import RayError

from ap2serve.backend.devices import choose_device, parse_device
from ap2serve.bulk.paths import absolute, is_remote
from ap2serve.bulk.rows import File, Scorer
from ap2serve.bulk.storage import Location
from ap2serve.bundle.files import Bundle
from ap2serve.errors import DataError, DeviceError, OptionError
from ap2serve.images.formats import align_pillow_limit
from ap2serve.inference.options import Options

_BLOCK_ROWS = (32, 1024)  # a block is one task
_BLOCKS_PER_ACTOR = 8
_THREADS_PER_GPU = 4
_RETRIES = 3  # of a block that raised, as when a store is down. A lost node's blocks have no limit


class Cluster:
    """Scores as a `Scorer` does, with one of those in each actor."""

    def __init__(self, bundle: Bundle, device: str, threads: int | None, max_megapixels: float) -> None:
        resources = ray.cluster_resources()
        kind, index = parse_device(device)
        if index:
            raise DeviceError("Under --ray, Ray gives each actor its GPU. Use --device cuda.")
        self._on_gpus = on_gpus = kind == "cuda" or (kind == "auto" and "GPU" in resources)
        gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
        self._threads = threads or (max(min(_THREADS_PER_GPU, cpus // max(gpus, 1)), 1) if on_gpus else 1)
        self._actors = max(gpus if on_gpus else cpus // self._threads, 1)
        # The bundle travels in Ray's object store, so only the driver needs its folder.
        whole = ray.put(replace(bundle, files={name: bundle.file(name) for name in bundle.files}))
        self._load = partial(_load, whole, "cuda" if on_gpus else "cpu", self._threads, max_megapixels)

    def scored(self, backlog: Iterable[File], count: int, options: Options) -> Iterator[pa.Table]:
        if not count:
            return
        size = min(max(math.ceil(count / (self._actors * _BLOCKS_PER_ACTOR)), _BLOCK_ROWS[0]), _BLOCK_ROWS[1])
        files, blocks = iter(backlog), []  # they wait in the object store, which can spill
        while block := list(islice(files, size)):
            rows = [{"name": name, "path": os.fsencode(absolute(path))} for name, path in block]
            blocks.append(ray.put(pa.Table.from_pylist(rows)))
        first = absolute(next(iter(backlog))[1])
        seen = first if not is_remote(first) and Location(first).exists() else None
        context = DataContext.get_current()
        context.retried_map_errors, context.max_map_retries = True, _RETRIES
        context.enable_progress_bars = False  # the command has its own
        # Or the first block, which finds all actors but one idle, would end them. A lost node still shrinks the pool.
        context.autoscaling_config.actor_pool_util_downscaling_threshold = -1
        try:
            scored = ray.data.from_arrow_refs(blocks).map_batches(
                _Actor,
                fn_constructor_args=(partial(self._load, seen), options),
                batch_size=None,
                batch_format="pyarrow",
                compute=ActorPoolStrategy(min_size=1, initial_size=min(self._actors, len(blocks))),
                num_cpus=self._threads,
                num_gpus=int(self._on_gpus),
            )
            yield from scored.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]  # of a traceback, which Ray has logged already
            raise DataError(f"Ray stopped the job, which the same command resumes: {cause}") from None


class _Actor:
    def __init__(self, load: Callable[[], Scorer], options: Options) -> None:
        self._load, self._options = load, options
        self._scorer: Scorer | None = None

    def __call__(self, files: pa.Table) -> pa.Table:
        # Loaded here, where a refusal reaches the user as it is, and not as a dead actor.
        self._scorer = self._scorer or self._load()
        named = zip(files["name"].to_pylist(), map(os.fsdecode, files["path"].to_pylist()), strict=True)
        return pa.concat_tables(self._scorer.scored(named, len(files), self._options))


def _load(bundle: Any, device: str, threads: int, max_megapixels: float, seen: str | None) -> Scorer:
    """`seen` is a file that the driver sees, and so every node must."""
    if seen and not Location(seen).exists():
        raise DataError(
            f"The node {ray.util.get_node_ip_address()} cannot see {seen}. "
            "Mount it at that path on every node, or use object storage."
        )
    align_pillow_limit(max_megapixels)
    return Scorer(ray.get(bundle), choose_device(device, threads), max_megapixels)


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address.startswith(("ray://", "http://", "https://")):
        raise OptionError(
            f"Ray Data cannot run through {address}. Run this command on a node of the cluster, "
            "or through `ray job submit`, with --ray auto."
        )
    try:
        ray.init(address=address, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise OptionError(f"No Ray cluster answers at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
