from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from pydantic import ValidationError

from ap2serve.bundle.preprocessing import Preprocessing

UNIT = {"mean": (0, 0, 0), "std": (1, 1, 1)}


def test_resize_takes_the_short_side_and_the_crop_the_centre():
    wide = np.random.default_rng(0).integers(256, size=(6, 12, 3), dtype=np.uint8)
    doubled = Image.fromarray(wide.repeat(2, 0).repeat(2, 1))
    preprocessing = Preprocessing(input_shape=(3, 4, 4), resize=6, interpolation="nearest", **UNIT)
    np.testing.assert_array_equal(preprocessing.pixels(doubled), wide[1:5, 4:8].transpose(2, 0, 1))


def test_a_thin_strip_is_cropped_without_being_resized_whole():
    strip = np.zeros((1, 4_000_001), np.uint8)
    strip[0, 1_999_990:2_000_010] = 200
    pixels = Preprocessing(input_shape=(3, 224, 224), resize=256, **UNIT).pixels(Image.fromarray(strip))
    assert pixels.shape == (3, 224, 224)
    assert (pixels == 200).all()


@pytest.mark.parametrize("size", [(60, 20), (10, 40), (8, 6), (16, 12)])
@pytest.mark.parametrize(("order", "fill"), [("rgb", (51, 102, 255)), ("bgr", (255, 102, 51))])
def test_pad_keeps_the_whole_picture_amid_the_mean(size, order, fill):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    settings = {"mean": (0.2, 0.4, 1), "std": (1, 1, 1), "channel_order": order}
    preprocessing = Preprocessing(input_shape=(3, 12, 16), pad=True, **settings)
    fitted = ImageOps.contain(picture, (16, 12), Image.Resampling.BILINEAR)
    expected = Image.new("RGB", (16, 12), fill)
    expected.paste(fitted, ((16 - fitted.width) // 2, (12 - fitted.height) // 2))
    pixels = preprocessing.pixels(picture)
    np.testing.assert_array_equal(pixels.transpose(1, 2, 0), expected)
    # The page sends this view back, and it must not be padded twice.
    np.testing.assert_array_equal(preprocessing.pixels(expected), pixels)
    if fitted.size != expected.size:
        np.testing.assert_allclose(preprocessing.normalise(pixels)[:, 0, 0], 0, atol=1e-6)


def test_mean_and_std_follow_the_channel_order():
    preprocessing = Preprocessing(
        input_shape=(3, 1, 1), mean=(0, 0, 0.5), std=(1, 1, 0.25), channel_order="bgr"
    )
    red = preprocessing.pixels(Image.new("RGB", (3, 2), "red"))
    assert preprocessing.normalise(red).ravel().tolist() == [0, 0, 2]


@pytest.mark.parametrize(("change", "message"), [({"mean": (0,)}, "input has 3"), ({"resize": 7}, "smaller")])
def test_contradictions_are_refused(change, message):
    with pytest.raises(ValidationError, match=message):
        Preprocessing(input_shape=(3, 8, 8), **UNIT | change)


# `picture`, and under `INTERPOLATION-HEIGHTxWIDTH` what cv2.resize of OpenCV 5.1 makes of it.
with np.load(Path(__file__).parents[2] / "fixtures" / "opencv-resize.npz") as stored:
    OPENCV = {name: stored[name].astype(int).transpose(2, 0, 1) for name in stored}
    NOISE = Image.fromarray(stored["picture"])


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_without_antialias_pixels_are_within_a_level_of_opencvs(interpolation):
    settings = {"interpolation": interpolation, "antialias": False, **UNIT}
    for height, width in ((7, 9), (45, 11)):
        preprocessing = Preprocessing(input_shape=(3, height, width), **settings)
        expected = OPENCV[f"{interpolation}-{height}x{width}"]
        assert np.abs(preprocessing.pixels(NOISE) - expected).max() <= 1
        assert np.abs(preprocessing.pixels(NOISE.getchannel("G")) - expected[1]).max() <= 1
    # albumentations rounds the longer side, 12.9, and rounds the margins, 1.5 and 3.5, down.
    cropped = Preprocessing(input_shape=(3, 6, 6), resize=9, **settings).pixels(NOISE)
    assert np.abs(cropped - OPENCV[f"{interpolation}-9x13"][:, 1:7, 3:9]).max() <= 1


@pytest.mark.parametrize(("rounding", "left"), [("nearest", 2), ("down", 1)])
def test_an_odd_margin(rounding, left):
    ramp = Image.fromarray(np.arange(4, dtype=np.uint8)[None])
    preprocessing = Preprocessing(input_shape=(3, 1, 1), resize=1, crop_rounding=rounding, **UNIT)
    assert preprocessing.pixels(ramp)[0, 0, 0] == left
