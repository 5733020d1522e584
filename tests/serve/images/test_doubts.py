import csv
import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from click.testing import CliRunner
from PIL import Image, PngImagePlugin

from ap2serve.cli import main
from tests.serve.helpers import SAMPLE_FILES, SAMPLES, b64, encoded, in_fourteen_bits
from tests.serve.images.pictures import CLEAN, COLUMNS, PICTURE, ROWS, read

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
STROKE = (abs(COLUMNS - ROWS) < 3) * 255
TROUSER = Image.open(SAMPLE_FILES[1]).copy()


def cut_out(colours, alpha):
    return encoded(
        Image.fromarray(np.dstack([np.broadcast_to(colours, CLEAN.shape), alpha]).astype(np.uint8))
    )


@pytest.mark.parametrize(
    ("colours", "alpha", "background", "doubted"),
    [
        (BLACK, STROKE, BLACK, True),
        ((51, 51, 51), STROKE, BLACK, True),
        (WHITE, STROKE, WHITE, True),
        (BLACK, STROKE, None, True),
        (CLEAN * (ROWS < 4)[..., None], STROKE, BLACK, True),  # black text under a coloured logo
        (CLEAN, 0 * STROKE, BLACK, True),
        (BLACK, STROKE, WHITE, False),
        (WHITE, STROKE, BLACK, False),
        (CLEAN, STROKE, BLACK, False),
        (255 - STROKE[..., None], STROKE, None, False),
        (CLEAN, 0 * STROKE, None, False),
        (STROKE[..., None], 255 * (ROWS + COLUMNS > 2), BLACK, False),  # a dark photo with a rounded corner
    ],
)
def test_ink_is_doubted_only_where_it_vanishes(colours, alpha, background, doubted):
    reason = read(cut_out(colours, alpha), background=background).review_reason
    assert ("transparency" in reason) if doubted else reason is None


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_of_several_frames_is_doubted_but_not_a_photo_with_its_preview(kind):
    alone = read(encoded(PICTURE, kind))
    first = read(encoded(PICTURE, kind, save_all=True, append_images=[PICTURE.rotate(180)]))
    assert alone.review_reason is None
    assert (first.review_reason is None) == (kind == "MPO")
    assert np.abs(first.pixels.astype(int) - alone.pixels).mean() < 2


def test_neither_channels_nor_a_thumbnail_are_further_pictures():
    channels, planes, pyramid = io.BytesIO(), CLEAN.transpose(2, 0, 1), io.BytesIO()
    tifffile.imwrite(channels, planes, imagej=True, metadata={"axes": "CYX"})
    with tifffile.TiffWriter(pyramid) as writer:
        writer.write(CLEAN)
        writer.write(CLEAN[::2, ::2])
    assert [read(file.getvalue()).review_reason for file in (channels, pyramid)] == [None, None]


@pytest.mark.parametrize(("curve", "doubted"), [(13, False), (16, True), (18, True)])
def test_hdr_is_doubted(curve, doubted):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, curve, 0, 1]))
    heic = encoded(PICTURE, "HEIF", save_nclx_profile=True, transfer_characteristics=curve)
    for file in (encoded(PICTURE, pnginfo=chunks), heic):
        assert ("HDR" in str(read(file).review_reason)) == doubted


def test_deep_colour_that_pillow_has_opened_is_not_passed_off_as_scaled():
    file = io.BytesIO()
    tifffile.imwrite(file, CLEAN * np.uint16(128))
    assert read(file.getvalue(), white_level=32767).review_reason is None
    assert "Pass its path" in read(Image.open(file), white_level=32767).review_reason


def test_a_doubtful_reading_is_accepted_at_no_door(predictor, server, tmp_path):
    # Its first frame is a picture that is accepted, so nothing but the reason can send it to review.
    frames = encoded(TROUSER, "TIFF", save_all=True, append_images=[TROUSER.rotate(90)])
    files = [SAMPLES[1], frames, in_fourteen_bits(SAMPLE_FILES[1])]
    for k, content in enumerate(files):
        (tmp_path / f"{k}.png").write_bytes(content)
    asked, images = {"max_error": 0.2, "compare": "ap1"}, [b64(file) for file in files]

    def command(*flags):
        paths = [str(tmp_path / f"{k}.png") for k in range(3)]
        return CliRunner().invoke(main, ["predict", *paths, "--max-error", "0.2", *flags]).stdout

    served = server.post("/predict", json={"images": images, **asked}).json()["predictions"]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [3], "data": images}
    reply = server.post("/v2/models/fashion-mnist/infer", json={"inputs": [tensor], "parameters": asked})
    outputs = {output["name"]: output["data"] for output in reply.json()["outputs"]}
    command("--out", str(tmp_path / "out.parquet"))
    for rows in (
        served,
        [row["comparisons"]["ap1"] for row in served],
        [{field: outputs[field][k] for field in ("decision", "review_reason")} for k in range(3)],
        predictor.predict(files, **asked).model_dump()["predictions"],
        json.loads(command("--format", "json"))["predictions"],
        list(csv.DictReader(io.StringIO(command("--format", "csv")))),
        pq.read_table(tmp_path / "out.parquet").sort_by("name").to_pylist(),
    ):
        assert [row["decision"] for row in rows] == ["accept", "review", "review"]
        clean, several, dark = (row["review_reason"] for row in rows)
        assert not clean and "several frames" in several and "14 of its 16 bits" in dark
    assert command().count("14 of its 16 bits") == 1
    assert predictor.predict(frames).predictions[0].review_reason == several
