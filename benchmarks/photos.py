"""What a 12-megapixel JPEG costs beside a small one, and what decoding it at a reduced size changes.

python -m benchmarks.photos --model BUNDLE FOLDER. Photos of less than 8 megapixels are passed over.
"""

import io
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageOps

from ap2serve import Predictor
from ap2serve.bundle.files import resolve
from ap2serve.images.folders import image_files
from ap2serve.images.loading import load_picture
from ap2serve.tasks import open_bundle
from benchmarks.speed.report import print_hardware, print_header, print_row, verdict

PHONE, SMALL, QUALITY = (4032, 3024), (500, 375), 95
TARGET = 2.8


def jpeg(photo, size):
    """Baseline and 4:2:0, as phones save them."""
    file = io.BytesIO()
    ImageOps.fit(photo, size).save(file, "JPEG", quality=QUALITY)
    return file.getvalue()


def costs(predictor, pairs, rounds):
    print_header("photo", "MB", "small, ms", "12 megapixels, ms", "ratio")
    ratios = []
    for name, files in pairs.items():
        small, large = np.median([[seconds(predictor, file) for file in files] for _ in range(rounds)], 0)
        ratios.append(large / small)
        figures = len(files[1]) / 1e6, small * 1e3, large * 1e3, ratios[-1]
        print_row(name, *(f"{figure:.3g}" for figure in figures))
    middle = np.median(ratios)
    print(
        f"\nMedian ratio {middle:.2f}, largest {max(ratios):.2f}; {TARGET} is {verdict(middle <= TARGET)}.\n"
    )


def seconds(predictor, file):
    """Of the processor, so that other programs count for little."""
    start = time.process_time()
    predictor.predict(file)
    return time.process_time() - start


def effects(predictor, preprocessing, files):
    levels, gaps, changed = [], [], 0
    for file in files:
        both = [file, Image.open(io.BytesIO(file))]  # a PIL image is decoded whole
        reduced, whole = (load_picture(source, preprocessing).pixels.astype(int) for source in both)
        levels.append(np.abs(reduced - whole))
        reduced, whole = predictor.predict(both, method="ap1", calibration="none").predictions
        gaps.append(np.abs(np.subtract(reduced.probabilities, whole.probabilities)).max())
        changed += reduced.label != whole.label
    print(f"Against a full decode of {len(files)} photos, {changed} labels change.")
    print(f"Pixels move by {np.mean(levels):.2f} levels on average, and at most {np.max(levels)}.")
    print(f"A photo's largest change of a probability: median {np.median(gaps):.4f}, most {max(gaps):.4f}.")


@click.command()
@click.argument("folder", type=Path)
@click.option("--model", required=True, help="A bundle's folder.")
@click.option("--rounds", default=5, help="Timings of each photo; 0 skips them.")
def main(folder, model, rounds):
    print_hardware()
    predictor, pairs = Predictor.load(model, threads=1), {}
    for path in image_files(folder):
        with Image.open(path) as photo:
            if photo.width * photo.height >= 8e6:
                pairs[path.stem] = [jpeg(photo.convert("RGB"), size) for size in (SMALL, PHONE)]
    if rounds:
        costs(predictor, pairs, rounds)
    effects(
        predictor, open_bundle(resolve(model)).manifest.preprocessing, [large for _, large in pairs.values()]
    )


if __name__ == "__main__":
    main()
