"""The ways in which a GPU can run a graph: with each set of the steps that docs/deployment.md describes."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from itertools import combinations

from onnx import ModelProto

from ap2serve.backend.buckets import Buckets
from ap2serve.backend.devices import Device
from ap2serve.backend.fusing import fused_for_cuda
from ap2serve.backend.gpu import gpu_at
from ap2serve.backend.load_check import CHECK_SIZE, made_up_feeds
from ap2serve.backend.native import COST_ON_A_GPU, FUNCTIONS, Library, cuda_library
from ap2serve.backend.ort import Runner, Setup, open_session, session_options
from ap2serve.backend.replay import Replay
from ap2serve.errors import DeviceError, GpuMemoryError
from ap2serve.text import counted

# What a graph loses without each step. Where two steps fail only together, the earlier one is kept.
STEPS = {
    "kernels": COST_ON_A_GPU,
    "buckets": "cuDNN plans its convolutions again for most batches",
    "graphs": "each kernel is launched on its own",
    "tf32": "it computes in float32",
}
DEFAULT_STEPS = ("kernels", "buckets")
# Emulated, TF32 took the zoo's graphs up to 9 times beyond float32's allowance.
_TF32_TOLERANCE_FACTOR = 30.0

logger = logging.getLogger(__name__)


def gpu_setups(model: ModelProto, device: Device, native: bool, max_rows: int) -> Iterator[Setup]:
    """All the steps first, then all but one, and so on, so that a step that fails drops only itself."""
    wanted = wanted_steps() if native else []
    library = cuda_library() if "kernels" in wanted else None
    wanted = [step for step in wanted if step != "kernels" or library]
    for count in reversed(range(len(wanted) + 1)):
        for steps in combinations(wanted, count):
            if "buckets" in steps or "graphs" not in steps:
                used = library if "kernels" in steps else None
                yield Setup(
                    used.kernels if used else FUNCTIONS,
                    "bucketed" if "buckets" in steps else "plain",
                    partial(_open, model, device, used, steps, max_rows),
                    steps=steps,
                    tolerance_factor=_TF32_TOLERANCE_FACTOR if "tf32" in steps else 1.0,
                )


def wanted_steps() -> list[str]:
    """The default steps, with those that AP2_GPU_STEPS adds and without those that it names after `no-`."""
    words = set(os.environ.get("AP2_GPU_STEPS", "").lower().replace(",", " ").split())
    if unknown := sorted(word for word in words if word.removeprefix("no-") not in STEPS):
        raise DeviceError(
            f"AP2_GPU_STEPS has no step {unknown[0]!r}. Choose among {', '.join(STEPS)}, "
            "and write no- before one to leave it out."
        )
    if {"graphs", "no-buckets"} <= words:
        raise DeviceError("AP2_GPU_STEPS has graphs, which need buckets, and no-buckets. Remove one of them.")
    return [step for step in STEPS if step in {*DEFAULT_STEPS, *words} and f"no-{step}" not in words]


def loss_between(best: Setup, taken: Setup) -> str:
    """The steps that were dropped and what that costs, in words."""
    dropped = (step for step in best.steps if step not in taken.steps)
    return ", and ".join(f"without the step `{step}`, so {STEPS[step]}" for step in dropped)


def _open(
    model: ModelProto, device: Device, library: Library | None, steps: tuple[str, ...], max_rows: int
) -> Runner:
    model = fused_for_cuda(model) if library else model
    gpu = gpu_at(device.index)
    gpu.holds_captures |= "graphs" in steps
    settings = gpu.provider_settings | {
        "use_tf32": str(int("tf32" in steps)),
        "enable_cuda_graph": str(int("graphs" in steps)),
    }

    def open_on_its_thread() -> Runner:
        session = open_session(model, device, gpu.sharing_memory(session_options(device, library)), settings)
        return Replay(session, device.name, device.index) if "graphs" in steps else session

    runner = gpu.keep(open_on_its_thread)
    if "buckets" not in steps:
        return runner
    buckets = Buckets(runner, model.graph, max_rows)
    _warm(buckets, model)
    return buckets


def _warm(buckets: Buckets, model: ModelProto) -> None:
    """Builds every plan and takes all the memory now. The largest goes first, so the others reuse its memory."""
    feeds, too_large = made_up_feeds(model, CHECK_SIZE), []
    names = [value.name for value in model.graph.output]
    for size in reversed(buckets.sizes):
        try:
            buckets.run(names, buckets.stretched(feeds, size))
        except GpuMemoryError:
            too_large.append(size)
    buckets.run(names, feeds)  # the check's own shape, so that under `graphs` the check meets a replay
    if too_large:
        logger.warning(
            "Graph %s does not fit in the GPU's memory with more than %s, so such batches will fail. "
            "Raise AP2_GPU_MEMORY_MB, or lower --max-batch.",
            model.graph.name,
            counted(min(too_large) // 2, "row"),
        )
