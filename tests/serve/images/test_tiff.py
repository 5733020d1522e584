"""Files that tifffile writes from known levels."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import Ap2Error, ImageError, LimitError
from ap2serve.images import tiff
from ap2serve.images.folders import image_files
from ap2serve.images.loading import load_picture
from tests.serve.helpers import encoded
from tests.serve.images.pictures import CLEAN, COLUMNS, PICTURE, over_background, seen

COLOUR, GREY, ALPHA = CLEAN / 255, CLEAN[..., :1] / 255, COLUMNS[..., None] / 31
PLANES = CLEAN.transpose(2, 0, 1)
SHOWN = over_background(CLEAN, ALPHA[..., 0])
# photometric, the samples from 0 to 1, the kinds of the extra ones, and what is seen
KINDS = {
    "grey": ("minisblack", GREY, (), CLEAN[..., :1]),
    "inverted": ("miniswhite", 1 - GREY, (), CLEAN[..., :1]),
    "grey, alpha": ("minisblack", np.dstack([GREY, ALPHA]), (2,), over_background(GREY * 255, ALPHA[..., 0])),
    "three bands": ("minisblack", COLOUR, (0, 0), CLEAN),
    "rgb": ("rgb", COLOUR, (), CLEAN),
    "rgb, infrared": ("rgb", np.dstack([COLOUR, ALPHA]), (0,), CLEAN),
    "rgb, alpha": ("rgb", np.dstack([COLOUR, ALPHA]), (2,), SHOWN),
    "premultiplied": ("rgb", np.dstack([COLOUR * ALPHA, ALPHA]), (1,), SHOWN),
}
STORED = [
    {},
    {"compression": "zlib", "tile": (16, 16)},
    {"compression": "lzw", "predictor": True, "bigtiff": True},
]


def written(levels, **keywords):
    file = io.BytesIO()
    tifffile.imwrite(file, levels, **keywords)
    return file.getvalue()


def layouts(levels, **keywords):
    for planar, order, stored in itertools.product([False, True], "<>", STORED):
        shaped = levels.transpose(2, 0, 1) if planar else levels
        config = {"planarconfig": 1 + planar} if levels.shape[2] > 1 else {}
        yield written(shaped.squeeze(), byteorder=order, **config, **stored, **keywords)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f2", "f4", "f8"])
def test_each_sample_format_byte_order_and_layout(dtype, kind):
    photometric, samples, extras, expected = KINDS[kind]
    levels = (samples if dtype[0] == "f" else np.rint(samples * np.iinfo(dtype).max)).astype(dtype)
    for data in layouts(levels, photometric=photometric, extrasamples=extras or None):
        assert np.abs(seen(data) - expected).max() < 2.5


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "i4", "f4"])
def test_levels_with_no_set_white_need_a_white_level(dtype):
    for data in layouts((CLEAN // 5).astype(dtype), photometric="rgb"):
        assert (seen(data, white_level=51) == CLEAN // 5 * 5).all()
        with pytest.raises(ImageError, match="--white-level"):
            seen(data)


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_the_other_colour_spaces(scale):
    lab = np.frombuffer(PICTURE.convert("LAB").tobytes(), np.uint8).reshape(CLEAN.shape)
    for levels, keywords in (
        (np.dstack([~CLEAN, 0 * CLEAN[..., 0]]), {"photometric": "separated"}),
        (np.asarray(PICTURE.convert("YCbCr")), {"photometric": "ycbcr", "subsampling": (1, 1)}),
        (lab, {"photometric": "cielab"}),
    ):
        for data in layouts(levels * scale, **keywords):
            assert np.abs(seen(data) - CLEAN).mean() < 2


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group4"),
        ("1", "tiff_ccitt"),
        ("P", "packbits"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("L", "lzma"),
    ],
)
def test_scans_and_photos_in_libtiffs_compressions(mode, compression):
    picture = PICTURE.convert(mode)
    data = encoded(picture, "TIFF", compression=compression)
    assert np.abs(seen(data) - np.asarray(picture.convert("RGB"))).mean() < 2


def test_a_palette_of_more_than_256_colours():
    palette = np.zeros((3, 65536), np.uint16)
    palette[:, :768] = PLANES.reshape(3, -1) * np.uint16(257)
    assert (seen(written(np.arange(768, dtype="u2").reshape(24, 32), colormap=palette)) == CLEAN).all()


def test_orientation_applies_to_what_pillow_cannot_read():
    assert (seen(written(np.rot90(COLOUR), photometric="rgb", extratags=[(274, "H", 1, 6)])) == CLEAN).all()


@pytest.mark.parametrize(
    ("stack", "keywords"),
    [
        (PLANES, {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite"}}),
        (np.stack([PLANES, ~PLANES]), {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        (np.stack([PLANES, ~PLANES], 1), {"ome": True, "metadata": {"axes": "CZYX"}}),
    ],
)
def test_channels_on_pages_of_their_own_become_colours(stack, keywords):
    for levels in (stack, stack * np.uint16(257)):
        assert (seen(written(levels, photometric="minisblack", **keywords)) == CLEAN).all()


def test_two_channels_are_red_and_green_and_slices_are_frames():
    assert (seen(written(PLANES[:2], imagej=True, metadata={"axes": "CYX"})) == CLEAN * (1, 1, 0)).all()
    assert (seen(written(PLANES, imagej=True, metadata={"axes": "ZYX"})) == CLEAN[..., :1]).all()


BANDS = written(np.zeros((24, 32, 13), "u2"), photometric="minisblack", planarconfig=1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (BANDS, "13 bands"),
        (written(np.zeros((5, 24, 32), "u1"), imagej=True, metadata={"axes": "CYX"}), "5 channels"),
        (written(np.zeros((24, 32), "c8")), "COMPLEXIEEEFP samples"),
        (written(np.zeros((24, 32), "u2"), photometric="cfa"), "CFA colours"),
        (written(CLEAN, compression="jpeg2000"), "JPEG2000 compression"),
        (written(np.full((24, 32), np.nan)), "not numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sound_files_are_refused_for_the_true_reason(data, cause):
    with pytest.raises(ImageError, match=f"^photo (?!.*damaged).*{cause}"):
        seen(data)


def test_a_tiff_is_known_by_its_content(tmp_path):
    (tmp_path / "scan").write_bytes(BANDS)
    assert image_files(tmp_path) == [tmp_path / "scan"]


def patched(data, **tags):
    data = bytearray(data)
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        for name, value in tags.items():
            struct.pack_into("<I", data, file.pages.first.tags[name].valueoffset, value)
    return bytes(data)


def test_without_the_extra_deflate_is_read_within_bounds_and_lzw_names_it(monkeypatch):
    monkeypatch.setattr(tiff, "_has_codecs", lambda: False)
    data, zeros = written(COLOUR, photometric="rgb", compression="zlib"), zlib.compress(bytes(1_000_000))
    assert (seen(data) == CLEAN).all()
    assert (seen(written(CLEAN * np.uint16(257), compression="lzw")) == CLEAN).all()
    with pytest.raises(ImageError, match=r"LZW.*pip install '\.\[tiff\]"):
        seen(written(COLOUR, photometric="rgb", compression="lzw"))
    with pytest.raises(ImageError, match="holds more than its pixels"):
        seen(patched(data, StripOffsets=len(data), StripByteCounts=len(zeros)) + zeros)


def test_memory_is_checked_before_decoding():
    strip, tile = (written(COLOUR, photometric="rgb", tile=tile) for tile in (None, (32, 32)))
    for data in (
        patched(strip, ImageWidth=6000, ImageLength=6000),
        patched(tile, TileWidth=2**15, TileLength=2**15),
    ):
        with pytest.raises(LimitError, match="unpacks to"):
            seen(data)


def test_missing_pixels_are_never_padded():
    data = written(COLOUR, photometric="rgb", rowsperstrip=8)
    for cut in (data[:-100], patched(data, ImageLength=40)):
        with pytest.raises(ImageError, match="cut short"):
            seen(cut)


FILES = [
    *layouts(COLOUR.astype("f4"), photometric="rgb"),
    written(PLANES, imagej=True, metadata={"axes": "CYX"}),
]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(FILES), st.integers(4, 300), st.binary(min_size=2, max_size=2))
def test_damage_gives_pixels_or_our_error(data, place, damage):
    preprocessing = Preprocessing(input_shape=(1, 8, 8), mean=(0,), std=(1,))
    try:
        pixels = load_picture(
            data[:place] + damage + data[place + 2 :], preprocessing, max_megapixels=1
        ).pixels
    except Ap2Error as error:
        assert str(error).startswith("The image ")
    else:
        assert pixels.shape == (1, 8, 8)
