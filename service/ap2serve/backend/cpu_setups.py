"""The ways in which a CPU can run a graph: our kernels in the blocked or the plain layout, or the functions."""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, parser, shape_inference

from ap2serve.backend.blocked import NCHWC, keep_blocked
from ap2serve.backend.devices import Device, import_onnxruntime
from ap2serve.backend.fusing import fuse_for_cpu
from ap2serve.backend.native import FUNCTIONS, Library, cpu_library
from ap2serve.backend.ort import ONE_CORE, Setup, open_session, session_options
from ap2serve.backend.winograd import speed_up_variances
from ap2serve.bundle.op_definitions import DOMAIN

_REORDER = f"""
    <ir_version: 9, opset_import: ["" : 20, "{NCHWC}" : 1]>
    probe (float[1, 64, 1, 2] x) => (float[1, 64, 1, 2] y) {{ y = {NCHWC}.ReorderInput (x) }}
"""


def cpu_setups(model: ModelProto, device: Device, native: bool) -> Iterator[Setup]:
    """Fastest first."""
    if library := cpu_library() if native else None:
        custom = _has_custom_ops(model.graph)
        if any(node.domain == DOMAIN for node in model.graph.node) and block_size() > 1:
            yield Setup(library.kernels, "blocked", partial(_open_blocked, model, device, library))
        yield Setup(library.kernels, "plain", partial(_open_plain, model, device, library), custom)
        if not custom:
            return
    yield Setup(FUNCTIONS, "plain", partial(_open_plain, model, device, None), needs_check=False)


def _has_custom_ops(graph: GraphProto) -> bool:
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return any(node.domain == DOMAIN for node in graph.node) or any(map(_has_custom_ops, inner))


def _open_plain(model: ModelProto, device: Device, library: Library | None) -> Any:
    return open_session(model, device, session_options(device, library))


def _open_blocked(model: ModelProto, device: Device, library: Library) -> Any:
    options = session_options(device, library)
    onnxruntime = import_onnxruntime()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # that is, in the order given
    return open_session(lower(model, library), device, options)


def lower(model: ModelProto, library: Library) -> ModelProto:
    """The model optimised for this CPU alone, in the blocked layout throughout."""
    options = session_options(ONE_CORE, library)
    with tempfile.TemporaryDirectory() as folder:  # onnxruntime hands its optimised graph only to a file
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        open_session(shape_inference.infer_shapes(model, data_prop=True), ONE_CORE, options)
        lowered = onnx.load(options.optimized_model_filepath)
    keep_blocked(lowered, block_size())
    if block_size() in (8, 16):  # the fused kernels are built for these
        speed_up_variances(lowered.graph, block_size())
        fuse_for_cpu(lowered.graph, block_size())
    return lowered


@cache
def block_size() -> int:
    """How many channels onnxruntime stores together on this CPU; 1 where it has no blocked layout."""
    try:
        probe = open_session(parser.parse_model(_REORDER), ONE_CORE, session_options(ONE_CORE))
    except Exception:  # the op exists only where the layout does
        return 1
    pixel_of_each_value = np.tile(np.arange(2, dtype=np.float32), (1, 64, 1, 1))
    return int(probe.run(None, {"x": pixel_of_each_value})[0].argmax())
