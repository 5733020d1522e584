"""Exports a pretrained model that has no dropout, and reports the time and what its posterior costs in NLL.

The photos need no labels: they are model-labelled by another bundle of the same classes, so that the
exported model is sometimes wrong.
"""

import argparse
import csv
import random
import tempfile
import time
from pathlib import Path

import ap2zoo
from ap2serve import Predictor
from ap2serve.images.folders import image_files
from ap2serve.tasks import open_bundle
from ap2zoo.frontends.class_names import class_names
from ap2zoo.frontends.loading import open_source
from ap2zoo.frontends.source import Wishes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--teacher", required=True, help="The bundle that gives the labels.")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    files = random.Random(0).sample(image_files(given.photos.resolve()), given.images)
    taught = Predictor.load(given.teacher).predict(files, method="ap1", top_k=1).predictions
    source = open_source(given.source, Wishes())
    names = class_names(source, None)
    with tempfile.TemporaryDirectory() as folder:
        labels = Path(folder, "labels.csv")
        with labels.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "label"), *((p.name, names[p.class_index]) for p in taught)])
        start, processor = time.perf_counter(), time.process_time()
        version = ap2zoo.export(source, given.out, calibration_data=labels)
    seconds, processor = time.perf_counter() - start, time.process_time() - processor
    print(f"Export took {seconds:.0f} s, and {processor:.0f} s of processor time.")
    quality = open_bundle(version).manifest.quality
    print(
        f"NLL on {quality['images']} held-out images: ap1 {quality['ap1']['nll']:.4f}, ap2 {quality['ap2']['nll']:.4f}"
    )


if __name__ == "__main__":
    main()
