import io
import math

import numpy as np
import pytest
import tifffile

from ap2serve.images import depth
from tests.serve.helpers import encoded
from tests.serve.images.pictures import CLEAN, COLUMNS, GREY, PICTURE, over_background, seen, written_png

LEFT = COLUMNS < 16


@pytest.fixture(autouse=True)
def no_recent_warning(monkeypatch):
    monkeypatch.setattr(depth, "_warned_at", -math.inf)


def twelve_bits(levels):
    return np.rint(levels * (4095 / 255)).astype(np.uint16)


def written(kind, levels):
    if kind == "png":
        return written_png(levels, greyscale=levels.ndim == 2, bitdepth=16)
    file = io.BytesIO()
    tifffile.imwrite(file, levels, compression=None if kind == "tiff" else "lzw")
    return file.getvalue()


@pytest.mark.parametrize("kind", ["png", "tiff", "lzw"])
@pytest.mark.parametrize("picture", [GREY, CLEAN], ids=["grey", "colour"])
def test_twelve_bits_in_sixteen_are_scaled_by_the_white_level_or_warned_of(caplog, kind, picture):
    data = written(kind, twelve_bits(picture))
    assert (seen(data, white_level=4095) == np.atleast_3d(picture)).all()
    assert (seen(written(kind, picture * np.uint16(257))) == np.atleast_3d(picture)).all()
    assert not caplog.messages
    assert seen(data).max() == seen(data).max() < 16
    [message] = caplog.messages
    assert message.startswith("photo uses only the lowest") and "--white-level" in message


@pytest.mark.parametrize("picture", [GREY[..., None], CLEAN], ids=["grey", "colour"])
def test_transparency_keeps_its_own_range(picture):
    settings, expected = (
        {"greyscale": picture.shape[2] == 1, "bitdepth": 16},
        over_background(picture, LEFT * 1.0),
    )
    with_alpha = written_png(np.dstack([twelve_bits(picture), LEFT * 65535]), alpha=True, **settings)
    keyed = written_png(
        twelve_bits(picture) * LEFT[..., None], transparent=(0,) * picture.shape[2], **settings
    )
    for data in (with_alpha, keyed):
        assert (seen(data, white_level=4095) == expected).all()


def test_eight_bits_are_left_alone():
    assert (seen(encoded(PICTURE), white_level=4095) == CLEAN).all()


def test_levels_above_the_white_level_are_white_and_warned_of(caplog):
    assert (seen(written("png", GREY * np.uint16(257)), white_level=4095) == 255).all()
    assert "mostly above the model's white level" in caplog.text
