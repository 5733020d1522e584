import io
import itertools
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import Ap2Error, ImageError, LimitError
from ap2serve.images.loading import load_picture
from tests.serve.helpers import encoded
from tests.serve.images.pictures import CLEAN, COLUMNS, GREY, PICTURE, over_background, seen, written_png


@pytest.mark.parametrize(
    ("kind", "mode", "keywords", "levels"),
    [
        ("PNG", "RGB", {}, 0),
        ("BMP", "RGB", {}, 0),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}, 0),
        ("TIFF", "CMYK", {}, 0),
        ("TIFF", "LAB", {}, 2),
        ("WEBP", "RGB", {"lossless": True}, 0),
        ("GIF", "RGB", {}, 4),
        ("JPEG", "RGB", {"quality": 98, "progressive": True}, 2),
        ("JPEG", "CMYK", {"quality": 98}, 2),
        ("AVIF", "RGB", {"quality": 98}, 2),
        ("HEIF", "RGB", {"quality": 98, "chroma": 444}, 2),
    ],
)
def test_each_format_gives_the_clean_picture(kind, mode, keywords, levels):
    assert np.abs(seen(encoded(PICTURE.convert(mode), kind, **keywords)) - CLEAN).mean() <= levels


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize(
    ("channels", "depth", "transparency"),
    [
        *itertools.product([1], [1, 2, 4, 8, 16], [None, "key"]),
        *itertools.product([3], [8, 16], [None, "key"]),
        *itertools.product([1, 3], [8, 16], ["alpha"]),
    ],
)
def test_every_png_type_matches_its_values(channels, depth, transparency, interlace):
    white = 2**depth - 1
    values = np.random.default_rng(0).integers(0, white + 1, (24, 32, channels + (transparency == "alpha")))
    key = values[0, 0] if transparency == "key" else None
    data = written_png(
        values,
        greyscale=channels == 1,
        alpha=transparency == "alpha",
        bitdepth=depth,
        interlace=interlace,
        transparent=None if key is None else tuple(key.tolist()),
    )
    alpha = values[..., -1] / white if transparency == "alpha" else (values != key).any(axis=2).astype(float)
    assert np.abs(seen(data) - over_background(values[..., :channels] * 255 / white, alpha)).max() < 2


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_transparency_in_the_other_formats(kind):
    opaque = COLUMNS < 16
    picture = Image.fromarray(np.dstack([CLEAN, opaque.astype(np.uint8) * 255]))
    data = encoded(picture, kind, **({} if kind == "TIFF" else {"quality": 95}))
    assert np.abs(seen(data) - over_background(CLEAN, opaque.astype(float))).mean() < 3


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_with_no_background_alpha_is_dropped_as_pillow_does(mode):
    data = encoded(Image.fromarray(np.dstack([CLEAN, (8 * COLUMNS).astype(np.uint8)])).convert(mode))
    assert (seen(data, background=None) == np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))).all()


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_palettes_with_alpha(depth):
    random = np.random.default_rng(0)
    palette, indices = random.integers(0, 256, (2**depth, 4)), random.integers(0, 2**depth, (24, 32))
    data = written_png(indices, bitdepth=depth, palette=[tuple(entry) for entry in palette.tolist()])
    assert np.abs(seen(data) - over_background(palette[indices, :3], palette[indices, 3] / 255)).max() < 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(kind, orientation):
    transposed = CLEAN.transpose(1, 0, 2)
    stored = [a[::y, ::x] for a in (CLEAN, transposed) for y, x in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
    stored[5], stored[7] = stored[7], stored[5]  # EXIF numbers the quarter turns the other way round
    exif = Image.Exif()
    exif[0x0112] = orientation
    quality = {} if kind == "TIFF" else {"quality": 95}
    data = encoded(Image.fromarray(stored[orientation - 1]), kind, exif=exif.tobytes(), **quality)
    assert np.abs(seen(data) - CLEAN).mean() < 3


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"#XYZ").replace(b"bXYZ", b"rXYZ").replace(b"#XYZ", b"bXYZ")
    swapped = encoded(Image.fromarray(CLEAN[..., ::-1]), icc_profile=red_and_blue_swapped)
    assert np.abs(seen(swapped) - CLEAN).max() <= 1
    assert (seen(encoded(PICTURE, icc_profile=srgb)) == CLEAN).all()
    assert (seen(encoded(PICTURE.convert("L"), icc_profile=srgb)) == GREY[..., None]).all()


def test_damaged_metadata_is_ignored():
    assert (seen(encoded(PICTURE, icc_profile=b"junk", exif=b"Exif\0\0junk")) == CLEAN).all()


@pytest.mark.parametrize(
    "deep", [GREY.astype("<u2") * 257, (GREY * 257.0).astype(">u2"), GREY / np.float32(255)]
)
def test_deep_tiffs_are_scaled(deep):
    assert (seen(encoded(Image.fromarray(deep), "TIFF")) == GREY[..., None]).all()


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_frame_is_used(kind):
    data = encoded(PICTURE, kind, save_all=True, append_images=[Image.new("RGB", PICTURE.size, "white")])
    assert np.abs(seen(data) - CLEAN).mean() < 5


@pytest.mark.parametrize("size", [(1, 1), (1, 20_000), (20_000, 1)])
def test_any_shape(size):
    assert (seen(encoded(Image.new("RGB", size, (9, 8, 7))), resize=32) == (9, 8, 7)).all()


def test_paths_images_and_arrays_agree(tmp_path):
    (tmp_path / "wrong.jpg").write_bytes(encoded(PICTURE))
    for source in (tmp_path / "wrong.jpg", str(tmp_path / "wrong.jpg"), PICTURE, CLEAN):
        assert (seen(source) == CLEAN).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "is empty"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "supported format"),
        (encoded(PICTURE, "EPS"), "supported format"),
        (encoded(PICTURE, "PPM"), "supported format"),
        (b"http://localhost/photo.png", "URL"),
        (encoded(PICTURE)[:20], "damaged"),
        (encoded(PICTURE).replace(b"\n", b""), "sent as text"),
        (encoded(PICTURE, "JPEG")[:-60], "cut short"),
        (encoded(Image.fromarray(GREY.astype(np.float32)), "TIFF"), "outside 0 to 1"),
        (encoded(Image.fromarray(GREY.astype(np.int32)), "TIFF"), "32-bit"),
        ("missing.png", "No such file"),
        (CLEAN / 255, "uint8"),
        (CLEAN.transpose(2, 0, 1), "shape"),
        (np.stack([GREY, GREY]), "stack of grey images as a list"),
        (None, "NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(source, cause):
    with pytest.raises(ImageError, match=f"^photo .*{cause}"):
        seen(source)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(12_000, 12_000), (90_000, 90_000), (1, 200_000)])
def test_size_is_checked_before_decoding(size):
    data = encoded(PICTURE)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(LimitError, match="limit"):
        seen(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


FILES = [encoded(PICTURE, kind) for kind in ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(FILES), st.integers(0, 400), st.binary(max_size=4))
def test_damage_gives_pixels_or_our_error(data, place, damage):
    preprocessing = Preprocessing(input_shape=(1, 8, 8), mean=(0,), std=(1,))
    try:
        pixels = load_picture(
            data[:place] + damage + data[place + 4 :], preprocessing, max_megapixels=1
        ).pixels
    except Ap2Error as error:
        assert str(error).startswith("The image ")
    else:
        assert (pixels.shape, pixels.dtype) == ((1, 8, 8), np.uint8)
