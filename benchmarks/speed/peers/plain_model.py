"""The peers' share of the work: decode a picture, and run the plain network on a batch."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image


class PlainModel:
    """Reads `plain.onnx` and `preprocessing.json` from the working directory."""

    def __init__(self, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession("plain.onnx", options)
        preprocessing = json.loads(Path("preprocessing.json").read_text())
        self.mean, self.std = (255 * preprocessing[name][0] for name in ("mean", "std"))
        self.temperature = np.ones(1, np.float32)

    def decode(self, text):
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("L").resize((28, 28)))

    def probabilities(self, pictures):
        inputs = (np.stack(pictures)[:, None].astype(np.float32) - self.mean) / self.std
        return self.session.run(["probabilities"], {"input": inputs, "temperature": self.temperature})[0]
