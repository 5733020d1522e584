import json
import struct

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.serve.helpers import SAMPLE_FILES, SAMPLES, assert_error, b64

MODEL = "fashion-mnist"
INFER = f"/v2/models/{MODEL}/infer"


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def files(*contents):
    return [
        triton.InferInput("image", [len(contents)], "BYTES").set_data_from_numpy(np.array(contents, object))
    ]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(MODEL, "2")
    assert not client.is_model_ready("birds")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    described = {
        o["name"]: (o["datatype"], o["shape"][1:]) for o in client.get_model_metadata(MODEL)["outputs"]
    }
    returned = client.infer(MODEL, files(SAMPLES[0])).get_response()["outputs"]
    assert described == {output["name"]: (output["datatype"], output["shape"][1:]) for output in returned}


def test_files_give_the_fields_of_predict(client, expected, predictor):
    result = client.infer(MODEL, files(*SAMPLES), request_id="mine")
    assert result.get_response()["id"] == "mine"
    assert result.as_numpy("label").tolist() == [each["label"].encode() for each in expected]
    for field in (
        "class_index",
        "confidence",
        "probabilities",
        "variances",
        "mutual_information",
        "unfamiliar",
    ):
        np.testing.assert_allclose(result.as_numpy(field), [each[field] for each in expected], atol=1e-5)
    for mask, each in zip(result.as_numpy("prediction_set"), expected, strict=True):
        assert set(np.array(predictor.classes)[mask]) == set(each["prediction_set"])


@pytest.mark.parametrize("binary", [True, False])
def test_a_preprocessed_tensor(server, client, expected, binary):
    preprocessing = server.get("/models").json()["models"][0]["preprocessing"]
    pixels = np.stack([np.asarray(Image.open(path)) for path in SAMPLE_FILES])[:, None] / 255
    values = ((pixels - preprocessing["mean"]) / preprocessing["std"]).astype(np.float32)
    tensor = triton.InferInput("input", values.shape, "FP32").set_data_from_numpy(values, binary_data=binary)
    outputs = [
        triton.InferRequestedOutput("variances", binary),
        triton.InferRequestedOutput("entropy", not binary),
    ]
    result = client.infer(MODEL, [tensor], model_version="2", outputs=outputs)
    for field in ("variances", "entropy"):
        np.testing.assert_allclose(result.as_numpy(field), [each[field] for each in expected], atol=1e-5)
    assert result.as_numpy("label") is None


def test_options_come_from_parameters(client, predictor):
    options = {"method": "AP1", "compare": "mc-10", "seed": 3}
    result = client.infer(MODEL, files(SAMPLES[0]), parameters=options)
    sampled = predictor.predict(SAMPLES[0], **options).predictions[0].comparisons["mc-10"]
    np.testing.assert_allclose(result.as_numpy("comparisons.mc-10.variances"), [sampled.variances], atol=1e-6)
    assert result.as_numpy("variances") is None
    assert result.get_response()["parameters"]["seed"] == 3


def test_the_client_shows_our_errors(client):
    with pytest.raises(InferenceServerException, match="image-1 is not an image"):
        client.infer(MODEL, files(SAMPLES[0], b"nothing of the kind"))
    with pytest.raises(InferenceServerException, match="no output 'variances'"):
        wanted = [triton.InferRequestedOutput("variances")]
        client.infer(MODEL, files(SAMPLES[0]), outputs=wanted, parameters={"method": "ap1"})


def test_plain_json_takes_base64(server, expected):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(SAMPLES[0])]}
    outputs = server.post(INFER, json={"inputs": [tensor]}).json()["outputs"]
    assert outputs[0] == {"name": "label", "shape": [1], "datatype": "BYTES", "data": [expected[0]["label"]]}


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"name": "pixels"}, "invalid_request", "'image' or 'input'"),
        ({"shape": [1, 28, 28]}, "invalid_request", "[N, 1, 28, 28]"),
        ({"shape": [0, 1, 28, 28], "data": []}, "no_images", "no image"),
        ({"data": [0] * 783}, "invalid_request", "784 numbers"),
        ({"data": ["0"] * 784}, "invalid_request", "784 numbers"),
        ({"data": [10**400] * 784}, "invalid_request", "784 numbers"),
        ({"data": [1e300] * 784}, "invalid_input", "infinity"),
        ({"data": [3e38] * 784}, "invalid_input", "overflows"),
        ({"data": None}, "invalid_request", "`data`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors(server, change, code, words):
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 1, 28, 28], "data": [0] * 784}
    assert_error(server.post(INFER, json={"inputs": [tensor | change]}), 400, code, words)


@pytest.mark.parametrize(
    ("binary", "declared", "header_length"),
    [
        (struct.pack("<I", 99) + b"x", 5, None),
        (b"xy", 2, None),
        (b"", 9, None),
        (b"", 0, "-1"),
        (b"", 0, "999"),
    ],
)
def test_bad_framing(server, binary, declared, header_length):
    tensor = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [1],
        "parameters": {"binary_data_size": declared},
    }
    header = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": header_length or str(len(header))}
    assert_error(server.post(INFER, content=header + binary, headers=headers), 400, "invalid_request", "byte")


@pytest.mark.parametrize("method", ["ap1", "ap2", "mc-2"])
def test_an_overflow_names_its_image_whichever_batch_it_ran_in(server, method):
    data = np.zeros((40, 784))
    data[35] = 3e38
    tensor = {"name": "input", "datatype": "FP32", "shape": [40, 1, 28, 28], "data": data.tolist()}
    body = {"inputs": [tensor], "parameters": {"method": method}}
    response = server.post("/v2/models/fashion-mnist/infer", json=body)
    assert_error(response, 400, "invalid_input", "overflows")
    assert response.json()["index"] == 35
