"""Usage: with_kserve.py URL IMAGE TENSOR.npy. Prints the probabilities that each way of asking gave."""

import asyncio
import base64
import json
import sys
from pathlib import Path

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

MODEL = "fashion-mnist"


async def main(url, image, tensor):
    client, found = InferenceRESTClient(RESTConfig(protocol="v2")), []
    assert await client.is_server_live(url)
    assert await client.is_server_ready(url)
    assert await client.is_model_ready(url, MODEL)
    for name, datatype, values, binary in [
        ("input", "FP32", tensor, False),
        ("input", "FP32", tensor, True),
        ("image", "BYTES", np.array([base64.b64encode(image)], object), False),
        ("image", "BYTES", np.array([image], object), True),
    ]:
        given = InferInput(name, list(values.shape), datatype)
        given.set_data_from_numpy(values, binary_data=binary)
        wanted = [RequestedOutput("probabilities", {"binary_data": True})] if binary else None
        parameters = {"method": "ap2", "timeout": 1_000_000, "priority": 1}
        request = InferRequest(MODEL, [given], parameters=parameters, request_outputs=wanted)
        reply = await client.infer(url, request, model_name=MODEL)
        found += reply.get_output_by_name("probabilities").as_numpy().tolist()
    await client.close()
    print(json.dumps(found))


asyncio.run(main(sys.argv[1], Path(sys.argv[2]).read_bytes(), np.load(sys.argv[3])))
