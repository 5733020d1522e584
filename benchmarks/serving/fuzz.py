"""Coverage-guided fuzzing of the parsers, through the whole application, in this process.

A run fails on a 500, on an error that is not our JSON, or on a label file that is not refused by name.
Arguments go to libFuzzer; the default stops after 60 s.
"""

import asyncio
import json
import struct
import sys
import tempfile
from pathlib import Path

import atheris
from PIL import Image

with atheris.instrument_imports(include=["ap2serve", "ap2zoo", "python_multipart"]):
    from ap2serve.errors import DataError
    from ap2serve.http.app import create_app
    from ap2serve.images.formats import FORMATS, align_pillow_limit
    from ap2serve.review.database import StoreError
    from ap2serve.serving.logs import configure_logging
    from ap2serve.serving.settings import Settings
    from ap2zoo.data.sources import open_data

from tests.serve.helpers import b64, encoded

PICTURE = Image.linear_gradient("L").resize((6, 4)).convert("RGB")
PNG = encoded(PICTURE)
INFER = "/v2/models/fashion-mnist/infer"


def seeds():
    """Valid inputs. The first byte picks the parser."""
    for kind in FORMATS:
        yield b"\0" + encoded(PICTURE, kind)
    options = {"method": "mc-2", "compare": ["ap1"], "seed": 1, "top_k": 2, "input_variance": 0.01}
    yield b"\0" + json.dumps({"images": [b64(PNG), f"data:;base64,{b64(PNG)}"], **options}).encode()
    part = b'--b\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
    yield b"\0" + part % (b"coverage", b"", b"0.9") + part % (b"file", b'; filename="a"', PNG) + b"--b--\r\n"
    yield b"\1model=fashion-mnist&version=2&compare=ap1,mc-2&calibration=none&seed=1&top_k=2&input_variance=0.1"
    yield b'\2multipart/form-data; boundary="b"\n1.5\nid-1'
    image = {"name": "image", "datatype": "BYTES", "shape": [1]}
    floats = {"name": "input", "datatype": "FP32", "shape": [1, 1, 28, 28]}
    rest = {
        "id": "a",
        "parameters": options,
        "outputs": [{"name": "label", "parameters": {"binary_data": True}}],
    }
    for tensor, binary in [
        (image | {"data": [b64(PNG)]}, b""),
        (floats | {"data": [[0] * 28] * 28}, b""),
        (image, struct.pack("<I", len(PNG)) + PNG),
        (floats, bytes(4 * 784)),
    ]:
        sized = tensor | {"parameters": {"binary_data_size": len(binary)}} if binary else tensor
        yield b"\3" + json.dumps({"inputs": [sized], **rest}).encode() + b"\n" + binary
    yield b'\4Title\npath;label\na.png;cat\n\nb\\c.JPG;"a; b"\n'


async def post(app, path, body, query=b"", headers=()):
    messages, replies = [{"type": "http.request", "body": body}], []

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        replies.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": query, "headers": list(headers)}
    await app(scope, receive, send)
    status = replies[0]["status"]
    assert status != 500, replies
    assert status == 200 or {"error", "code"} <= json.loads(replies[1]["body"]).keys()


async def try_input(app, folder, data):
    parser, data = data[0] % 5 if data else 0, data[1:]
    if parser == 0:
        await post(app, "/predict", data)
    elif parser == 1:
        await post(app, "/predict", PNG, query=data)
    elif parser == 2:
        names = (b"content-type", b"x-timeout-s", b"x-request-id")
        await post(app, "/predict", PNG, headers=zip(names, data.split(b"\n"), strict=False))
    elif parser == 3:
        header, _, binary = data.partition(b"\n")
        await post(
            app, INFER, header + binary, headers=[(b"inference-header-content-length", b"%d" % len(header))]
        )
    else:
        (folder / "labels.csv").write_bytes(data)
        try:
            open_data(folder / "labels.csv")
        except (DataError, StoreError) as error:  # a file that begins like SQLite's is taken for a store
            assert "labels.csv" in str(error)


if __name__ == "__main__":
    Path("build").mkdir(exist_ok=True)  # where a failing input is saved
    configure_logging("error", "text")
    align_pillow_limit(1)
    app = create_app(Settings(threads=1, reload_s=0, max_samples=20, max_megapixels=1))
    with (
        tempfile.TemporaryDirectory() as corpus,
        tempfile.TemporaryDirectory() as scratch,
        asyncio.Runner() as runner,
    ):
        for number, seed in enumerate(seeds()):
            (Path(corpus) / str(number)).write_bytes(seed)
        arguments = [
            sys.argv[0],
            corpus,
            "-max_total_time=60",
            "-seed=1",
            "-timeout=10",
            "-artifact_prefix=build/",
            *sys.argv[1:],
        ]
        atheris.Setup(arguments, lambda data: runner.run(try_input(app, Path(scratch), data)))
        atheris.Fuzz()
