import base64
import json

import pytest
from PIL import Image

from ap2serve import Reply
from tests.serve.helpers import SAMPLE_FILES, SAMPLES, assert_error, assert_same_answer, b64, encoded

IMAGE = SAMPLES[0]


def test_the_reply_is_the_predictors(server, predictor):
    options = {"compare": "ap1,mc-10", "seed": 5, "top_k": 4}
    reply = server.post("/predict", content=IMAGE, params=options).json()
    assert Reply.model_validate(reply).model_dump() == reply
    assert list(reply.pop("timings_ms")) == ["ap2", "ap1", "mc-10"]
    assert reply == predictor.predict(IMAGE, **options).model_dump(exclude={"timings_ms"})


def test_files_keep_their_names_and_order(server, expected):
    names = [f"<b>{k} é猫;.PNG" for k in range(40)]
    files = [("file", (name, SAMPLES[k % 3], "text/plain")) for k, name in enumerate(names)]
    predictions = server.post("/predict", files=files, data={"Method": " AP2 ", "seed": ""}).json()[
        "predictions"
    ]
    assert [prediction["name"] for prediction in predictions] == names
    for k, prediction in enumerate(predictions):
        assert_same_answer(prediction, expected[k % 3])


@pytest.mark.parametrize(
    "content_type",
    [
        "application/x-www-form-urlencoded",
        "application/json",
        "image/jpeg",
        "multipart/form-data; boundary=x",
        "",
    ],
)
def test_content_decides_and_not_content_type(server, expected, content_type):
    form = (
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + IMAGE + b"\r\n--b--\r\n"
    )
    for body in (IMAGE, json.dumps({"images": [b64(IMAGE)]}), form):
        response = server.post("/predict", content=body, headers={"Content-Type": content_type})
        assert_same_answer(response.json()["predictions"][0], expected[0])


def test_base64_in_each_spelling(server, expected):
    data = IMAGE + b"\xfb\xff" * (2 + (len(IMAGE) % 3 == 2))  # so that it has padding
    wrapped = base64.encodebytes(data).decode()
    url_safe = base64.urlsafe_b64encode(data).decode()
    assert "=" in url_safe
    assert url_safe != b64(data)
    texts = [
        wrapped,
        wrapped.replace("\n", "\r\n"),
        url_safe.rstrip("="),
        f" DATA:image/png;base64,{b64(data)}",
    ]
    as_a_shell_pastes_it = f'{{"images": ["{wrapped}"]}}'
    bodies = [json.dumps({"images": texts}).encode(text) for text in ("utf-8", "utf-8-sig", "utf-16")]
    for body in (*bodies, as_a_shell_pastes_it):
        for prediction in server.post("/predict", content=body).json()["predictions"]:
            assert_same_answer(prediction, expected[0])


def test_a_50_megapixel_photo_passes(server, expected):
    with Image.open(SAMPLE_FILES[0]) as sample:
        photo = encoded(sample.resize((8160, 6144), Image.Resampling.NEAREST), "JPEG")
    assert server.predict(photo)["label"] == expected[0]["label"]


def test_input_noise_raises_the_variances(server, expected):
    noisy = server.predict(input_variance=0.05)
    assert sum(noisy["logit_variances"]) > sum(expected[0]["logit_variances"])
    assert noisy["prediction_set"] is None


@pytest.mark.parametrize(
    ("sent", "status", "code", "words"),
    [
        ({}, 400, "no_images", "field `file`"),
        ({"json": {"images": []}}, 400, "no_images", "no image"),
        ({"json": {"image": "x"}}, 400, "invalid_request", "`images`"),
        ({"json": {"images": ["shoe.png"]}}, 400, "invalid_base64", "not its name"),
        ({"json": {"images": ["http://localhost/a.png"]}}, 400, "invalid_base64", "URL"),
        ({"json": {"images": [5]}}, 400, "invalid_base64", "string"),
        ({"json": [1]}, 400, "invalid_json", "object"),
        ({"json": {"images": [[0] * 5000]}}, 413, "body_too_large", "values"),
        ({"content": b'{"images": ['}, 400, "invalid_json", "line 1"),
        ({"content": b'{"\\ud800": 1}'}, 400, "unknown_option", "no option"),
        ({"content": b"@shoe.png"}, 400, "invalid_request", "--data-binary"),
        ({"content": b"--b\r\nContent-Disposition: form-data\r\n\r\nx"}, 400, "invalid_form", "name"),
        ({"content": b"--b\r\nContent-Disposition: x; name=a\r\n\r\nx"}, 400, "invalid_form", "ends before"),
        (
            {"content": IMAGE, "headers": {"Content-Encoding": "gzip"}},
            415,
            "unsupported_encoding",
            "Compressed",
        ),
        ({"content": IMAGE, "headers": {"X-Timeout-S": "soon"}}, 400, "invalid_request", "X-Timeout-S"),
        ({"files": {"image": ("a.png", IMAGE)}}, 400, "invalid_request", "`file`"),
        ({"files": {"file": (None, "shoe.png")}}, 400, "invalid_request", "file=@"),
        ({"content": IMAGE, "params": {"metod": "ap1"}}, 400, "unknown_option", "method"),
        ({"content": IMAGE, "params": {"compare": "mc-6000,mc-6001"}}, 400, "too_many_samples", "10000"),
        ({"content": IMAGE, "params": {"coverage": "0.9999999"}}, 400, "coverage_unavailable", "at most"),
        ({"content": IMAGE, "params": {"model": "birds"}}, 404, "unknown_model", "fashion-mnist"),
        ({"content": IMAGE, "params": {"version": "9"}}, 404, "unknown_model", "version 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(server, sent, status, code, words):
    assert_error(server.post("/predict", **sent), status, code, words)


def test_a_bad_image_is_pointed_to(server):
    files = [("file", (f"{k}.png", IMAGE[:90] if k == 35 else IMAGE)) for k in range(40)]
    response = server.post("/predict", files=files)
    assert_error(response, 400, "invalid_image", "35.png")
    assert response.json()["index"] == 35


def test_routing_errors_are_json_too(server):
    assert_error(server.get("/predict"), 405, "method_not_allowed", "GET")
    assert_error(server.get("/nowhere"), 404, "not_found")
    assert_error(server.get("/static/..%2Fapp.py"), 404, "not_found")


def test_models_describes_the_bundle(server, predictor):
    listing = server.get("/models").json()
    [model] = listing["models"]
    assert (listing["default"], model["versions"], model["classes"]) == (
        "fashion-mnist",
        ["2"],
        predictor.classes,
    )
    assert (model["provider"], model["capabilities"]["input_noise"]) == ("CPUExecutionProvider", True)
