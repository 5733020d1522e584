"""One graph, ready to run on a device."""

from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto

from ap2serve.devices import CUDA_PROVIDER, Device, import_onnxruntime
from ap2serve.errors import DeviceError


class Session:
    """Safe to run from several threads at once."""

    def __init__(self, model: ModelProto, device: Device, *, native: bool = True) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = device.threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        settings = {"use_tf32": "0"} if device.provider == CUDA_PROVIDER else {}
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [(device.provider, settings)], enable_fallback=False
        )
        if device.provider not in self._session.get_providers():
            raise DeviceError(f"onnxruntime could not start {device.provider}. Use --device cpu.")
        self.kernels = "onnx-functions"
        self.input_names: list[str] = [value.name for value in self._session.get_inputs()]
        self.output_names: list[str] = [value.name for value in self._session.get_outputs()]

    def run(self, feeds: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        outputs: list[NDArray[Any]] = self._session.run(self.output_names, feeds)
        return outputs
