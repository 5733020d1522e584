"""Opening onnxruntime sessions, with the settings that every graph shares."""

import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, parser, shape_inference

from ap2serve.backend.blocked import NCHWC, keep_blocked
from ap2serve.backend.devices import CPU_PROVIDER, Device, import_onnxruntime
from ap2serve.backend.fusing import fuse_filters
from ap2serve.backend.native import Library
from ap2serve.errors import DeviceError

ONE_CORE = Device("cpu", CPU_PROVIDER, 1, "it prepares and checks graphs")

_REORDER = f"""
    <ir_version: 9, opset_import: ["" : 20, "{NCHWC}" : 1]>
    probe (float[1, 64, 1, 2] x) => (float[1, 64, 1, 2] y) {{ y = {NCHWC}.ReorderInput (x) }}
"""


def session_options(device: Device, library: Library | None = None) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = device.threads
    options.log_severity_level = 3  # errors only
    # Threads spin between the nodes of a run, but not between runs, when images are being decoded.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if library is not None:
        options.register_custom_ops_library(str(library.path))
    return options


def open_session(
    model: ModelProto, device: Device, options: Any, settings: Mapping[str, str] | None = None
) -> Any:
    """An `onnxruntime.InferenceSession` on this device and no other."""
    session = import_onnxruntime().InferenceSession(
        model.SerializeToString(), options, [(device.provider, dict(settings or {}))], enable_fallback=False
    )
    if device.provider not in session.get_providers():
        raise DeviceError(f"onnxruntime could not start {device.provider}. Use --device cpu.")
    return session


def open_blocked(model: ModelProto, device: Device, library: Library) -> Any:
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
    fuse_filters(lowered.graph, block_size())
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
