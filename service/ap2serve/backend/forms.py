"""The forms in which a device can run a graph, fastest first. The CUDA ones have not yet run on a GPU."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, ValueInfoProto, helper

from ap2serve.backend.buckets import Buckets, Feeds
from ap2serve.backend.devices import Device
from ap2serve.backend.engine import block_size, open_blocked, open_session, session_options
from ap2serve.backend.native import FUNCTIONS, Library, cpu_library, cuda_library
from ap2serve.errors import DeviceError
from ap2serve.format.op_definitions import DOMAIN

GPU_STEPS = ("kernels", "buckets", "graphs", "tf32")
WARMED_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Runner(Protocol):
    def run(self, output_names: list[str], feeds: Feeds, /) -> list[NDArray[Any]]: ...


class Form(NamedTuple):
    kernels: str
    layout: str  # plain, blocked or bucketed
    open: Callable[[], Runner]
    needs_check: bool


def cpu_forms(model: ModelProto, device: Device, native: bool) -> Iterator[Form]:
    if library := cpu_library() if native else None:
        custom = any(node.domain == DOMAIN for node in model.graph.node)
        if custom and block_size() > 1:
            yield Form(library.kernels, "blocked", lambda: open_blocked(model, device, library), True)
        yield Form(library.kernels, "plain", lambda: _open(model, device, library), custom)
        if not custom:
            return
    yield Form(FUNCTIONS, "plain", lambda: _open(model, device, None), False)


def cuda_forms(model: ModelProto, device: Device, native: bool) -> Iterator[Form]:
    if steps := gpu_steps() if native else set():
        yield _cuda_form(model, device, steps)
    yield _cuda_form(model, device, set())


def gpu_steps() -> set[str]:
    """What AP2_GPU_STEPS adds to the default, which is the ONNX functions in float32."""
    steps = set(os.environ.get("AP2_GPU_STEPS", "").lower().replace(",", " ").split())
    if unknown := sorted(steps.difference(GPU_STEPS)):
        raise DeviceError(f"AP2_GPU_STEPS has no step {unknown[0]!r}. Choose among {', '.join(GPU_STEPS)}.")
    return steps | {"buckets"} if "graphs" in steps else steps


def _open(model: ModelProto, device: Device, library: Library | None, **settings: str) -> Runner:
    session: Runner = open_session(model, device, session_options(device, library), settings)
    return session


def _cuda_form(model: ModelProto, device: Device, steps: set[str]) -> Form:
    library = cuda_library() if "kernels" in steps else None
    settings = {"use_tf32": str(int("tf32" in steps)), "enable_cuda_graph": str(int("graphs" in steps))}
    settings["device_id"] = str(device.index)

    def open_form() -> Runner:
        session = _open(model, device, library, **settings)
        if "buckets" not in steps:
            return session
        buckets = Buckets(session, device.name)
        for size in WARMED_SIZES:
            buckets.run([], made_up_feeds(model, size))
        return buckets

    layout = "bucketed" if "buckets" in steps else "plain"
    return Form(library.kernels if library else FUNCTIONS, layout, open_form, True)


def inputs_of(model: ModelProto) -> list[ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def made_up_feeds(model: ModelProto, size: int, seed: int = 0) -> Feeds:
    """Each free axis has this size. Floats are positive and integers valid rows, which suits any input."""
    generator = np.random.default_rng(seed)
    feeds = {}
    for value in inputs_of(model):
        tensor = value.type.tensor_type
        shape = [dim.dim_value or size for dim in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        rows = (np.indices(shape).sum(0) + seed) % size
        feeds[value.name] = np.asarray(generator.uniform(0.1, 2, shape) if dtype.kind == "f" else rows, dtype)
    return feeds
