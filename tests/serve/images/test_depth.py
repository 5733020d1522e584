import io

import numpy as np
import pytest
import tifffile

from tests.serve.helpers import encoded
from tests.serve.images.pictures import (
    CLEAN,
    COLUMNS,
    GREY,
    PICTURE,
    over_background,
    read,
    seen,
    written_png,
)

LEFT = COLUMNS < 16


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
def test_twelve_bits_in_sixteen_are_scaled_by_the_white_level_or_doubted(kind, picture):
    data = written(kind, twelve_bits(picture))
    assert (seen(data, white_level=4095) == np.atleast_3d(picture)).all()
    assert (seen(written(kind, picture * np.uint16(257))) == np.atleast_3d(picture)).all()
    assert read(data, white_level=4095).review_reason is None
    assert read(written(kind, picture * np.uint16(257))).review_reason is None
    assert "--white-level 4095" in read(data).review_reason
    assert "--white-level 16383" in read(written(kind, 4 * twelve_bits(picture))).review_reason
    assert "far below" in read(data, white_level=65535).review_reason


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


@pytest.mark.parametrize("kind", ["png", "tiff", "lzw"])
@pytest.mark.parametrize("picture", [GREY, CLEAN], ids=["grey", "colour"])
def test_fifteen_bits_are_doubted_by_their_white_and_a_dim_picture_is_not(kind, picture):
    def up_to(highest):
        return written(kind, np.rint(picture * (highest / picture.max())).astype(np.uint16))

    assert "--white-level 32767" in read(up_to(32767)).review_reason
    assert [read(up_to(32767), white_level=white).review_reason for white in (32767, 65535)] == [None] * 2
    assert [read(up_to(highest)).review_reason for highest in (20_000, 32_000, 34_000)] == [None] * 3


def test_eight_bits_are_left_alone():
    assert (seen(encoded(PICTURE), white_level=4095) == CLEAN).all()


def test_levels_above_the_white_level_are_white_and_doubted():
    on_black = written("png", GREY * (COLUMNS < 8) * np.uint16(257))
    assert (seen(on_black, white_level=4095)[:, :8] == 255).all()
    assert "mostly above the white level" in read(on_black, white_level=4095).review_reason


def test_floats_that_stay_near_zero_are_doubted():
    assert read(written("tiff", (GREY / 255).astype(np.float32))).review_reason is None
    assert "far below" in read(written("tiff", (GREY / 65535).astype(np.float32))).review_reason
