"""Gives the newest version of each zoo model what the web page shows: a line on its input, and sample pictures.

The bundles of mnist and cifar10 hold no images of their data sets. Their samples are drawn here, or are photos that
are free of copyright. PHOTOS is the folder `skimage/data` of scikit-image, which has those.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from ap2serve.bundle.files import MANIFEST, SAMPLE_PREFIX, resolve
from ap2zoo.publish.writing import _one_line_a_field

ZOO = Path(__file__).parent / "pretrained"
EXPECTS = {
    "fashion-mnist": "This model expects one piece of clothing, a shoe or a bag, light on a black background.",
    "mnist": "This model expects one handwritten digit, light on a black background.",
    "cifar10": "This model expects a colour photo that one animal or vehicle fills.",
}

# All shapes are given as x, y, x, y, ... on a square of 100 by 100.
PEN_STROKES: list[list[Sequence[float]]] = [
    [(56, 8, 26, 14, 12, 70, 36, 104, 74, 80, 82, 14, 46, 10)],
    [(62, 4, 52, 50, 42, 96)],
    [(22, 26, 48, -4, 82, 20, 58, 64, 14, 92, 16, 80, 50, 86, 90, 84)],
    [(22, 16, 62, -2, 80, 26, 38, 48), (38, 48, 84, 50, 74, 96, 34, 96, 16, 82)],
    [(32, 6, 14, 58, 22, 64, 86, 52), (72, 8, 66, 50, 60, 96)],
    [(86, 8, 60, 10, 36, 12), (36, 12, 28, 46), (28, 46, 74, 36, 82, 84, 40, 100, 16, 80)],
    [(68, 4, 32, 26, 16, 84, 54, 102, 86, 62, 52, 48, 28, 72)],
    [(14, 16, 50, 14, 82, 10), (82, 10, 56, 52, 42, 98)],
    [(70, 14, 40, -2, 16, 28, 60, 54, 78, 86, 40, 104, 16, 76, 56, 46, 82, 22, 66, 10)],
    [(74, 16, 44, -2, 12, 34, 38, 60, 72, 34, 74, 14), (74, 14, 66, 56, 54, 98)],
]

Shape = tuple[str, str, Sequence[float]]  # a method of ImageDraw, a colour and the points
AIRPLANE: list[Shape] = [
    ("polygon", "#59616e", (48, 48, 36, 28, 43, 28, 62, 46)),
    ("polygon", "#e9ecf0", (8, 50, 20, 46, 82, 40, 95, 45, 84, 52, 26, 57)),
    ("polygon", "#5b6270", (22, 55, 90, 48, 84, 53, 28, 59)),
    ("polygon", "#a52a30", (10, 50, 4, 29, 11, 29, 25, 47)),
    ("polygon", "#3d4450", (44, 53, 24, 72, 33, 72, 64, 51)),
]
SHIP: list[Shape] = [
    ("rectangle", "#46698a", (0, 64, 100, 100)),
    ("polygon", "#1f232c", (8, 56, 95, 50, 85, 70, 12, 70)),
    ("polygon", "#eceae4", (17, 56, 21, 43, 66, 43, 76, 52)),
    ("rectangle", "#d8d8d4", (28, 35, 58, 43)),
    ("rectangle", "#3b4350", (25, 46, 64, 48)),
    ("rectangle", "#a5392c", (36, 23, 44, 35)),
]
TRUCK: list[Shape] = [
    ("rectangle", "#8a8884", (0, 66, 100, 100)),
    ("rectangle", "#232325", (8, 60, 92, 76)),
    ("rectangle", "#e8e5dc", (6, 24, 64, 62)),
    ("polygon", "#b3261e", (66, 34, 85, 34, 94, 52, 94, 70, 66, 70)),
    ("polygon", "#27313b", (72, 38, 83, 38, 89, 51, 72, 51)),
    *(("ellipse", "#131313", (x, 64, x + 18, 82)) for x in (15, 70)),
    *(("ellipse", "#b5b5b5", (x, 70, x + 6, 76)) for x in (21, 76)),
]
CAR: list[Shape] = [
    ("rectangle", "#4c6340", (0, 22, 100, 56)),
    ("rectangle", "#999792", (0, 56, 100, 100)),
    ("ellipse", "#2a2a2c", (4, 64, 96, 78)),
    ("polygon", "#c0211f", (4, 52, 18, 48, 30, 34, 60, 34, 73, 48, 95, 54, 96, 68, 4, 68)),
    ("polygon", "#2c3640", (24, 48, 33, 37, 58, 37, 67, 48)),
    *(("ellipse", "#131313", (x, 57, x + 20, 77)) for x in (13, 66)),
    *(("ellipse", "#c8c8c8", (x, 63, x + 8, 71)) for x in (19, 72)),
]
BIRD: list[Shape] = [
    ("rectangle", "#7f9c5a", (0, 0, 100, 100)),
    ("polygon", "#4b3a28", (0, 86, 100, 74, 100, 80, 0, 92)),
    ("polygon", "#2e261e", (50, 62, 53, 62, 55, 82, 52, 82)),
    ("ellipse", "#d98a4a", (38, 32, 70, 68)),
    ("polygon", "#54432f", (58, 30, 56, 48, 38, 62, 14, 76, 12, 71, 38, 40)),
    ("ellipse", "#54432f", (52, 18, 72, 37)),
    ("polygon", "#1c1812", (70, 24, 82, 28, 70, 31)),
]


def digit(strokes: Sequence[Sequence[float]]) -> Image.Image:
    """As in MNIST, it fills a box of 20 pixels in the middle of 28."""
    picture = Image.new("L", (140, 140))
    pen = ImageDraw.Draw(picture)
    for stroke in strokes:
        points = np.reshape(stroke, (-1, 2)) * 0.92 + 24
        for _ in range(7):  # Chaikin's corner cutting, which turns a polyline into a curve
            cuts = np.stack([3 * points[:-1] + points[1:], points[:-1] + 3 * points[1:]], 1) / 4
            points = np.concatenate([points[:1], cuts.reshape(-1, 2), points[-1:]])
        for x, y in points:
            pen.ellipse((x - 6, y - 6, x + 6, y + 6), fill=255)
    return picture.resize((28, 28), Image.Resampling.BOX)


def scene(shapes: Sequence[Shape]) -> Image.Image:
    """Before a sky, with some mottling and blur, since flat colours are like no photo."""
    picture = ImageOps.colorize(Image.linear_gradient("L").resize((100, 100)), "#7fa6d6", "#dfe8f0")
    for method, colour, points in shapes:
        getattr(ImageDraw.Draw(picture), method)(points, fill=colour)
    mottling = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 12), dtype=np.uint8))
    picture = Image.blend(picture, mottling.resize(picture.size).convert("RGB"), 0.1)
    return picture.filter(ImageFilter.GaussianBlur(0.6)).resize((32, 32), Image.Resampling.BILINEAR)


def photo(path: Path) -> Image.Image:
    with Image.open(path) as picture:
        return ImageOps.fit(picture.convert("RGB"), (32, 32), Image.Resampling.BILINEAR)


def furnish(name: str, pictures: Sequence[Image.Image]) -> None:
    bundle = resolve(ZOO / name)
    manifest = json.loads((bundle / MANIFEST).read_text("utf-8"))
    manifest["provenance"]["expects"] = EXPECTS[name]
    for number, picture in enumerate(pictures):
        path = bundle / f"{SAMPLE_PREFIX}{number}.png"
        Image.frombytes(picture.mode, picture.size, picture.tobytes()).save(path)  # without a photo's profile
        manifest["checksums"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    (bundle / MANIFEST).write_text(_one_line_a_field(manifest), "utf-8")


@click.command(help=__doc__)
@click.argument("photos", type=click.Path(exists=True, path_type=Path))
def main(photos: Path) -> None:
    furnish("fashion-mnist", [])
    furnish("mnist", [digit(strokes) for strokes in PEN_STROKES])
    cat, cup = photo(photos / "chelsea.png"), photo(photos / "coffee.png")
    furnish("cifar10", [cat, *map(scene, (AIRPLANE, CAR, BIRD, SHIP, TRUCK)), cup])


if __name__ == "__main__":
    main()
