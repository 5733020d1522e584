import io
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import png
import pytest
from PIL import Image, ImageCms

from ap2serve import Ap2Error, Client
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.images.loading import as_file, load_picture
from tests.serve.helpers import SAMPLE_FILES, SAMPLES, assert_same_answer, encoded

COLOURS = np.random.default_rng(0).integers(256, size=(9, 14, 3), dtype=np.uint8)


def test_the_reply_is_the_predictors_over_several_batches(server, predictor, tmp_path):
    odd = tmp_path / 'a "b"\\\nż.png'
    odd.write_bytes(SAMPLES[3])
    images = [odd, *SAMPLE_FILES, *SAMPLES * 2, np.asarray(Image.open(odd)), Image.open(odd).rotate(90)]
    options = {
        "compare": ["ap1", "mc-3"],
        "seed": 1,
        "max_error": 0.02,
        "top_k": 3,
        "coverage_per_class": True,
    }
    found, wanted = (
        Client(f"{server.url}/").predict(iter(images), **options),
        predictor.predict(images, **options),
    )
    apart = {"predictions", "timings_ms"}
    assert found.model_dump(exclude=apart) == wanted.model_dump(exclude=apart)
    for one, other in zip(found.predictions, wanted.predictions, strict=True):
        for ours, theirs in [(one, other), (one.comparisons["mc-3"], other.comparisons["mc-3"])]:
            assert (ours.name, ours.decision, ours.label) == (theirs.name, theirs.decision, theirs.label)
            assert_same_answer(ours.model_dump(), theirs.model_dump())


def turned(mode, kind):
    exif = Image.Exif()
    exif[274] = 6
    return Image.open(io.BytesIO(encoded(Image.fromarray(COLOURS).convert(mode), kind, exif=exif)))


def second_frame():
    first, second = Image.fromarray(COLOURS), Image.fromarray(~COLOURS)
    image = Image.open(io.BytesIO(encoded(first, "GIF", save_all=True, append_images=[second])))
    image.seek(1)
    return image


def dark_deep_colour():
    file = io.BytesIO()
    png.Writer(14, 9, greyscale=False, bitdepth=16).write(file, COLOURS.reshape(9, -1).astype(int) * 16)
    return Image.open(file)


def with_swapped_primaries():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    return Image.open(io.BytesIO(encoded(Image.fromarray(COLOURS), icc_profile=swapped)))


@pytest.mark.parametrize(
    "make",
    [
        *(lambda m=m: Image.fromarray(COLOURS).convert(m) for m in ("1", "P", "PA", "LA", "YCbCr")),
        *(lambda pair=pair: turned(*pair) for pair in [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "TIFF")]),
        lambda: Image.fromarray(COLOURS[..., 0] * np.uint16(16)),
        lambda: np.dstack([COLOURS, COLOURS[..., 0]]),
        lambda: Image.fromarray(COLOURS[..., 0] / np.float32(255)),
        second_frame,
        dark_deep_colour,
        with_swapped_primaries,
    ],
)
def test_a_picture_in_memory_is_sent_as_the_predictor_sees_it(make):
    preprocessing = Preprocessing(input_shape=(3, 8, 8), mean=(0.5,) * 3, std=(1,) * 3)
    found, wanted = load_picture(as_file(make(), "a"), preprocessing), load_picture(make(), preprocessing)
    np.testing.assert_array_equal(found.pixels, wanted.pixels)
    assert found.review_reason == wanted.review_reason


def failure(client, images, **options):
    with pytest.raises(Ap2Error) as caught:
        client.predict(images, **options)
    return caught.value.code, caught.value.index


def test_batches_shrink_to_the_servers_limits_and_errors_point_to_their_image(strict_server, expected):
    client, padded = Client(strict_server.url, "first\n"), SAMPLES[0] + bytes(300_000)
    reply = client.predict([*SAMPLES, padded, padded])
    assert [p.label for p in reply.predictions] == [p["label"] for p in [*expected, expected[0], expected[0]]]
    assert failure(client, [*SAMPLES, b"no picture"]) == ("unsupported_format", 10)
    assert failure(client, [SAMPLES[0], padded * 9]) == ("body_too_large", 1)
    assert failure(client, [SAMPLES[0], "missing.png"]) == ("invalid_image", 1)
    assert client.predict(SAMPLES[0], max_miss={"Shirt": 0.1}).options.max_miss == {"Shirt": 0.1}
    assert failure(client, []) == ("no_images", None)
    assert failure(client, SAMPLES, model="other") == ("unknown_model", None)
    assert failure(Client(strict_server.url), SAMPLES) == ("unauthorized", None)
    with pytest.raises(TypeError, match="no option topk"):
        client.predict(SAMPLES, topk=1)


@contextmanager
def standing_before(server, refusals):
    """Gives its URL and the bodies that it got. It answers with the refusals first, and then as `server`."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            status, text = (
                refusals.pop(0) if refusals else (200, server.post(self.path, content=bodies[-1]).text)
            )
            self.send_response_only(status)
            self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", bodies
        finally:
            proxy.shutdown()


def test_retry_after_is_honoured_and_the_first_batch_settles_the_version(server, monkeypatch):
    waits, busy = [], (503, json.dumps({"error": "Full.", "code": "overloaded"}))
    monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)
    with standing_before(server, [busy] * 4) as (url, bodies):
        assert failure(Client(url, retries=1), SAMPLES) == ("overloaded", None)
        assert len(Client(url).predict(SAMPLES * 4).predictions) == 40
    assert waits.count(7) == 3
    assert [b'name="version"\r\n\r\n2' in body for body in bodies[-2:]] == [False, True]


def test_what_is_no_server_is_named_and_no_secret_is_repeated(server):
    with standing_before(server, [(200, "<html>Sign in"), (502, "[]")]) as (url, _):
        assert failure(Client(url), SAMPLES) == failure(Client(url), SAMPLES) == ("unreachable", None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert failure(Client(f"http://127.0.0.1:{closed.getsockname()[1]}"), SAMPLES)[0] == "unreachable"
    for arguments in [("localhost:8000",), ("http://me:secret@localhost",), (server.url, "secret\nkey")]:
        with pytest.raises(Ap2Error) as caught:
            Client(*arguments)
        assert "secret" not in str(caught.value)
