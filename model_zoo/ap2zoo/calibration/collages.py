"""Pictures that stand in for photos: overlapping shapes of all sizes, which have edges and flat parts as scenes do."""

import numpy as np
from PIL import Image, ImageDraw

from ap2serve.bundle.preprocessing import Preprocessing
from ap2zoo.data.images import Pixels

_COUNT, _SIDE, _SHAPES, _COLOURS = 256, 128, 120, 4


def collages(preprocessing: Preprocessing, seed: int) -> Pixels:
    random, pictures = np.random.default_rng(seed), []
    for _ in range(_COUNT):
        palette = 0.7 * random.integers(256, size=(_COLOURS, 1)) + 0.3 * random.integers(
            256, size=(_COLOURS, 3)
        )
        colours = (
            (random.choice(palette, _SHAPES) + random.normal(0, 20, (_SHAPES, 1))).clip(0, 255).astype(int)
        )
        centres = random.uniform(0, _SIDE, (_SHAPES, 2))
        radii = (
            random.uniform(0.3, 1, (_SHAPES, 2)) * 0.55 * _SIDE / np.arange(1, _SHAPES + 1)[:, None] ** 0.6
        )
        draw = ImageDraw.Draw(picture := Image.new("RGB", (_SIDE, _SIDE), tuple(colours[-1])))
        for at, box in enumerate(np.hstack([centres - radii, centres + radii]).tolist()):
            (draw.rectangle if at % 2 else draw.ellipse)(box, tuple(colours[at]))
        pictures.append(preprocessing.pixels(picture))
    return Pixels(np.stack(pictures), None)
