"""A known picture, and what a model sees of a file."""

import io

import numpy as np
import png
from PIL import Image

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.images.loading import load_picture

BACKGROUND = (10, 200, 90)
ROWS, COLUMNS = np.mgrid[:24, :32]
CLEAN = np.stack([40 + 5 * COLUMNS, 30 + 7 * ROWS, 220 - 3 * ROWS - 2 * COLUMNS], axis=2).astype(np.uint8)
PICTURE = Image.fromarray(CLEAN)
GREY = np.asarray(PICTURE.convert("L"))


def read(source, height=24, width=32, background=BACKGROUND, **keywords):
    preprocessing = Preprocessing(
        input_shape=(3, height, width), mean=(0, 0, 0), std=(1, 1, 1), background=background, **keywords
    )
    return load_picture(source, preprocessing, name="photo")


def seen(source, *size, **keywords):
    return read(source, *size, **keywords).pixels.transpose(1, 2, 0).astype(int)


def over_background(colours, alpha):
    return alpha[..., None] * colours + (1 - alpha[..., None]) * BACKGROUND


def written_png(values, **keywords):
    file = io.BytesIO()
    png.Writer(32, 24, **keywords).write(file, values.reshape(24, -1).tolist())
    return file.getvalue()
