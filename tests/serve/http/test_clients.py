"""What standard clients add by themselves. tests/clients has those that need an environment of their own."""

import http.client
import json
import shutil
import subprocess

import pytest

from tests.serve.helpers import SAMPLE_FILES, SAMPLES, assert_error, assert_same_answer, b64

INFER = "/v2/models/fashion-mnist/infer"
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQAoAAAAAIAAAAA"


def message(request=None, tensor=None, output=None):
    image = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [1],
        "data": [b64(SAMPLES[0])],
        "parameters": tensor,
    }
    return {"inputs": [image], "outputs": [{"name": "label", "parameters": output}], "parameters": request}


def test_other_peoples_parameters_pass(server, expected):
    theirs = {"timeout": 5000, "priority": 1, "sequence_id": 7, "content_type": "base64", "headers": None}
    theirs |= {"model_name": "x", "user_id": "a", "trace": True}
    reply = server.post(INFER, json=message(theirs, theirs, theirs) | {"model_name": "fashion-mnist"})
    assert reply.json()["outputs"][0]["data"] == [expected[0]["label"]]


@pytest.mark.parametrize(
    "name", ["metod", "topk", "Top-K", "compair", "sed", "inputVariance", "coverage_level"]
)
def test_a_misspelt_option_is_still_an_error(server, name):
    assert_error(server.post(INFER, json=message({name: 1})), 400, "unknown_option", "Did you mean")


@pytest.mark.parametrize(
    "sent",
    [
        {"tensor": {"method": "ap1"}},
        {"output": {"classification": 3}},
        {"tensor": {"shared_memory_region": "a"}},
    ],
)
def test_a_tensors_parameter_that_would_change_the_reply_is_refused(server, sent):
    assert_error(server.post(INFER, json=message(**sent)), 400, "invalid_request", "not supported here")


def test_an_offer_to_upgrade_keeps_the_body_and_the_connection(server, expected):
    image = SAMPLES[0] + bytes(300_000)
    with server.connect("/predict", f"{H2C}\r\nContent-Length: {len(image)}") as connection:
        again = f"POST /predict HTTP/1.1\r\nHost: test\r\n{H2C}\r\nTransfer-Encoding: chunked\r\n\r\n"
        for sent in (image, again.encode() + b"%x\r\n%s\r\n0\r\n\r\n" % (len(image), image)):
            connection.sendall(sent)
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert_same_answer(json.loads(response.read())["predictions"][0], expected[0])


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_http2(server, expected):
    command = [
        "curl",
        "-sS",
        "--noproxy",
        "*",
        "--http2",
        "-F",
        f"file=@{SAMPLE_FILES[0]}",
        f"{server.url}/predict",
    ]
    assert_same_answer(
        json.loads(subprocess.check_output(command, timeout=60))["predictions"][0], expected[0]
    )


def test_every_probe_takes_head(server):
    model = "/v2/models/fashion-mnist"
    for path in (
        "/healthz",
        "/readyz",
        "/v2/health/live",
        "/v2/health/ready",
        f"{model}/ready",
        f"{model}/versions/2/ready",
    ):
        head = server.client.head(path)
        assert (head.status_code, head.content) == (200, b"")
        assert int(head.headers["Content-Length"]) == len(server.get(path).content)
    assert server.client.head("/v2/models/birds/ready").status_code == 404
