import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.images.jpeg import reduce_jpeg
from tests.serve.helpers import encoded
from tests.serve.images.pictures import seen

# Sharp squares show a shift by a fraction of a pixel. Neither side is a multiple of the scale.
SQUARES = np.random.default_rng(0).integers(0, 256, (40, 60), np.uint8)
PHOTO = Image.fromarray(SQUARES).resize((3601, 2405), Image.Resampling.NEAREST)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("framing", [{"resize": 100}, {"pad": True}], ids=["crop", "pad"])
def test_a_large_jpeg_comes_close_to_a_full_decode(orientation, framing):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PHOTO, "JPEG", exif=exif.tobytes())
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    gap = np.abs(seen(data, 96, 96, **framing) - seen(whole, 96, 96, **framing))
    assert 0 < gap.mean() < 1


@pytest.mark.parametrize(
    ("size", "settings", "decoded_width"),
    [
        ((4032, 3024), {}, 1008),
        ((4032, 3024), {"resize": 512}, 2016),
        ((4032, 3024), {"antialias": False}, 4032),
        ((4032, 3024), {"interpolation": "nearest"}, 4032),
        ((3000, 2000), {}, 3000),
    ],
)
def test_only_a_far_larger_picture_is_reduced(size, settings, decoded_width):
    image = Image.open(io.BytesIO(encoded(Image.new("L", size), "JPEG")))
    reduce_jpeg(image, Preprocessing(input_shape=(1, 224, 224), mean=(0,), std=(1,), **settings))
    assert image.width == decoded_width
