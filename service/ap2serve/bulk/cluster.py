"""A job on Ray Data, which schedules the blocks, repeats those of a lost node and keeps the checkpoints.

Ray writes a file in place and repairs a torn one when it resumes. So its files stay in a folder that Parquet's
readers pass over, until all are there; `Output.collect` then makes them parts.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata
from ray.data.checkpoint import CheckpointConfig
from ray.data.datasource import BlockBasedFileDatasink
from ray.exceptions import RayError

from ap2serve.backend.devices import choose_device, parse_device
from ap2serve.bulk.backlog import Backlog
from ap2serve.bulk.local import scored_batches
from ap2serve.bulk.output import JOB, Output, write_rows
from ap2serve.bulk.paths import absolute, is_remote
from ap2serve.bulk.rows import Scorer
from ap2serve.bulk.storage import Location
from ap2serve.bundle.files import Bundle
from ap2serve.errors import DataError, DeviceError, OptionError
from ap2serve.images.formats import align_pillow_limit
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options

_BLOCK_ROWS = (32, 1024)  # a block is one task, one file and one checkpoint
_BLOCKS_PER_ACTOR = 8
_THREADS_PER_GPU = 4
_RETRIES = 3  # of a block that raised, as when a store is down. A lost node's blocks have no limit


@dataclass(frozen=True)
class _Setup:
    """What an actor needs. The bundle travels in Ray's object store, so only the driver needs its folder."""

    bundle: Any  # a reference
    options: Options
    device: str
    threads: int
    max_megapixels: float
    shared_paths: list[str]  # that the driver sees, and so every node must


class _Actor:
    def __init__(self, setup: _Setup) -> None:
        self._setup = setup
        self._scorer: Scorer | None = None

    def __call__(self, files: pa.Table) -> pa.Table:
        # Loaded here, where a refusal reaches the user as it is, and not as a dead actor.
        self._scorer = self._scorer or self._load()
        named = zip(files["name"].to_pylist(), map(os.fsdecode, files["path"].to_pylist()), strict=True)
        return pa.concat_tables(scored_batches(named, len(files), self._scorer, self._setup.threads))

    def _load(self) -> Scorer:
        setup = self._setup
        if unseen := [path for path in setup.shared_paths if not Location(path).exists()]:
            raise DataError(
                f"The node {ray.util.get_node_ip_address()} cannot see {unseen[0]}. "
                "Mount it at that path on every node, or use object storage."
            )
        align_pillow_limit(setup.max_megapixels)
        model = Model(ray.get(setup.bundle), choose_device(setup.device, threads=1))
        return Scorer(model, setup.options, setup.max_megapixels)


class _Files(Datasource):  # type: ignore[misc]
    """Ray's checkpoints need a plan that begins with a read. The blocks wait in the object store, which can spill."""

    def __init__(self, backlog: Backlog, block_rows: int) -> None:
        super().__init__()
        self.tasks = []
        files = iter(backlog)
        while block := list(islice(files, block_rows)):
            names, paths = zip(*block, strict=True)
            table = pa.table({"name": names, "path": [os.fsencode(absolute(path)) for path in paths]})
            size = BlockMetadata(
                num_rows=len(table), size_bytes=table.nbytes, exec_stats=None, input_files=None
            )
            self.tasks.append(ReadTask(partial(_read, ray.put(table)), size))

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        return self.tasks


def _read(block: Any) -> list[pa.Table]:
    _keep_worker()
    return [ray.get(block)]


@cache
def _keep_worker() -> Any:
    """Ray ends a worker that idles for a second while all CPUs are taken, unless it owns an object.

    Starting another for each block's read and write would cost seconds of CPU.
    """
    return ray.put(None)


class _Parts(BlockBasedFileDatasink):  # type: ignore[misc]
    def write_block_to_file(self, block: Any, file: pa.NativeFile) -> None:
        _keep_worker()
        write_rows(block.to_arrow(), file)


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


def run_on_ray(
    backlog: Backlog, output: Output, bundle: Bundle, device: str, threads: int | None, max_megapixels: float
) -> None:
    resources = ray.cluster_resources()
    kind, index = parse_device(device)
    if index:
        raise DeviceError("Under --ray, Ray gives each actor its GPU. Use --device cuda.")
    on_gpus = kind == "cuda" or (kind == "auto" and "GPU" in resources)
    gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
    # One CPU is left over for the actor that filters by the checkpoints.
    threads = threads or (max(min(_THREADS_PER_GPU, (cpus - 1) // max(gpus, 1)), 1) if on_gpus else 1)
    actors = max(gpus if on_gpus else cpus // threads, 1)
    whole = replace(bundle, files={name: bundle.file(name) for name in bundle.files})
    first = next(iter(backlog))[1]
    seen = [
        (output.folder / JOB).address,
        *([first] if not is_remote(first) and Location(first).exists() else []),
    ]
    setup = _Setup(
        ray.put(whole),
        output.job.parsed_options,
        "cuda" if on_gpus else "cpu",
        threads,
        max_megapixels,
        list(map(absolute, seen)),
    )
    block_rows = math.ceil(len(backlog) / (actors * _BLOCKS_PER_ACTOR))
    files = _Files(backlog, min(max(block_rows, _BLOCK_ROWS[0]), _BLOCK_ROWS[1]))
    resumed = output.ray_checkpoints.exists()
    context = DataContext.get_current()
    context.checkpoint_config = _checkpoints(output.ray_checkpoints)
    context.retried_map_errors, context.max_map_retries = True, _RETRIES
    # Or the first block, which finds all actors but one idle, would end them. A lost node still shrinks the pool.
    context.autoscaling_config.actor_pool_util_downscaling_threshold = -1
    # Reading names and writing rows are light, and must not wait for a CPU while the actors hold them all.
    light = max(actors // 8, 1)
    try:
        ray.data.read_datasource(
            files, override_num_blocks=len(files.tasks), num_cpus=0, compute=TaskPoolStrategy(size=light)
        ).map_batches(
            _Actor,
            fn_constructor_args=(setup,),
            batch_size=None,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(
                min_size=1, initial_size=max(min(actors - resumed, len(files.tasks)), 1)
            ),
            num_cpus=threads,
            num_gpus=int(on_gpus),
        ).write_datasink(
            _Parts(output.ray_rows.path, filesystem=output.folder.system, file_format="parquet"),
            ray_remote_args={"num_cpus": 0},
            concurrency=light,
        )
    except RayError as error:
        raise DataError(f"Ray stopped the job, which the same command resumes: {_cause(error)}") from None
    output.collect(finished=True)


def _checkpoints(folder: Location) -> CheckpointConfig:
    folder.system.create_dir(folder.path)
    config = CheckpointConfig(
        id_column="name",
        checkpoint_path=folder.path,
        override_filesystem=folder.system,
        delete_checkpoint_on_success=False,  # `Output.collect` does, at a moment when a kill does no harm
    )
    config.checkpoint_actor_pool_max_size = 1
    return config


def _cause(error: RayError) -> str:
    """Ray's message is a traceback, which it has logged already."""
    return str(error).strip().splitlines()[-1]
