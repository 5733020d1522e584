"""The peers' share of the work: decode a picture, and run the plain network on a batch."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

OVERSAMPLING = 2.5


class PlainModel:
    """Reads `plain.onnx` and `preprocessing.json` from the working directory."""

    def __init__(self, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession("plain.onnx", options)
        preprocessing = json.loads(Path("preprocessing.json").read_text())
        self.mean, self.std = (
            255 * np.float32(preprocessing[name])[:, None, None] for name in ("mean", "std")
        )
        self.channels, self.side, _ = preprocessing["input_shape"]
        self.resize = preprocessing["resize"]
        self.resample = Image.Resampling[preprocessing["interpolation"].upper()]
        self.temperature = np.ones(1, np.float32)

    def decode(self, text, reduced):
        """What torchvision's `Resize` and `CenterCrop` do. `reduced` decodes at the size that ap2serve does."""
        image = Image.open(io.BytesIO(base64.b64decode(text)))
        if reduced:
            image.draft(None, (int(OVERSAMPLING * self.resize),) * 2)
        mode = "L" if self.channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        size = [
            int(self.resize * side / min(image.size)) if self.resize else self.side for side in image.size
        ]
        left, top = (round((side - self.side) / 2) for side in size)
        pixels = np.atleast_3d(image.resize(size, self.resample))
        return pixels[top : top + self.side, left : left + self.side].transpose(2, 0, 1)

    def probabilities(self, pictures):
        inputs = (np.stack(pictures).astype(np.float32) - self.mean) / self.std
        return self.session.run(["probabilities"], {"input": inputs, "temperature": self.temperature})[0]
