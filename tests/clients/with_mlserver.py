"""Usage: with_mlserver.py URL IMAGE TENSOR.npy. Prints the probabilities that each way of asking gave."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
from mlserver.codecs import Base64Codec, NumpyCodec
from mlserver.types import (
    InferenceRequest,
    InferenceResponse,
    MetadataModelResponse,
    Parameters,
    RequestOutput,
)

url, image, tensor = sys.argv[1], Path(sys.argv[2]).read_bytes(), np.load(sys.argv[3])
model, replies = f"{url}/v2/models/fashion-mnist", []
MetadataModelResponse.model_validate_json(urllib.request.urlopen(model).read())

numbers = InferenceRequest(inputs=[NumpyCodec.encode_input("input", tensor)])
files = InferenceRequest(
    inputs=[Base64Codec.encode_input("image", [image], use_bytes=False)],
    outputs=[RequestOutput(name="probabilities", parameters=Parameters(content_type="np"))],
    parameters=Parameters(content_type="base64", method="ap2"),
)
for request in (numbers, files):
    replies.append(urllib.request.urlopen(f"{model}/infer", request.model_dump_json().encode()).read())

Path("requests.txt").write_text(numbers.model_dump_json() + "\n")
command = [Path(sys.executable).with_name("mlserver"), "infer", "-u", url.removeprefix("http://")]
subprocess.run(
    [*command, "-m", "fashion-mnist", "-i", "requests.txt", "-o", "replies.txt"], stdout=sys.stderr
)
replies.append(Path("replies.txt").read_text())

outputs = [output for reply in replies for output in InferenceResponse.model_validate_json(reply).outputs]
print(json.dumps([NumpyCodec.decode_output(o)[0].tolist() for o in outputs if o.name == "probabilities"]))
