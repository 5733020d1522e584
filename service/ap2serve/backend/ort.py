"""Opening onnxruntime's own sessions, with the settings that every graph shares."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from onnx import ModelProto

from ap2serve.backend.devices import CPU_PROVIDER, Device, import_onnxruntime
from ap2serve.backend.native import Library
from ap2serve.errors import DeviceError

ONE_CORE = Device("cpu", CPU_PROVIDER, 1, "it prepares and checks graphs")

Feeds = dict[str, NDArray[Any]]


class Runner(Protocol):
    """An `onnxruntime.InferenceSession`, or something wrapped around one."""

    def run(self, output_names: list[str], feeds: Feeds, /) -> list[NDArray[Any]]: ...


class Setup(NamedTuple):
    """One way in which a device might run a graph."""

    kernels: str
    layout: str  # plain, blocked or bucketed
    open: Callable[[], Runner]
    needs_check: bool = True
    steps: tuple[str, ...] = ()  # of AP2_GPU_STEPS
    tolerance_factor: float = 1.0  # how much further than float32 its rounding may take the outputs


def session_options(device: Device, library: Library | None = None) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = device.threads
    options.log_severity_level = 3  # errors only
    # Threads spin between the nodes of a run, but not between runs, when images are being decoded.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not device.spins:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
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
    session._model_bytes = None  # a second copy of the weights, kept only for a change of provider
    return session
