"""Measures the built-in model's uncertainty, and exits with 1 if it has got worse.

Run it whenever the model's weights or graphs change, and copy the figures to docs/measurements/promises.md.
"""

import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import click
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.bundle.files import DEFAULT_MODEL, resolve
from ap2serve.images.folders import image_files
from ap2serve.inference.options import Options
from ap2serve.inference.runtime import Runtime
from ap2serve.inference.sampling import Sampler, chunk_rows
from ap2serve.promises.conformal import threshold
from ap2serve.promises.doubts import all_doubts
from ap2serve.promises.scores import UNFAMILIAR_ABOVE
from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import Classification, class_scores
from ap2zoo.data.images import Images
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation import metrics
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.scoring import score
from benchmarks.limits import Limits
from benchmarks.ranking import auroc

# The least AUROC of ap2's novelty. It is 0.697 and 0.936, and moves by about 0.01 with the model that is trained.
LEFT_OUT = {"Shirt": 0.68, "Sandal": 0.92}
NLL_MARGIN = 0.003  # ap2's NLL is 0.0018 above ap1's and 0.0015 above mc-100's


class Checks(Limits):
    def __init__(self, model, mnist, photos, images, threads):
        super().__init__()
        self.bundle = open_bundle(resolve(model))
        self.manifest, self.device = self.bundle.manifest, choose_device("cpu", threads)
        self.runtime = Runtime(self.bundle, self.device)
        self.data, self.mnist, self.photos, self.images = open_data("fashion-mnist"), mnist, photos, images
        self.test = self.data.test.load(self.manifest.preprocessing, self.manifest.classes)

    @cached_property
    def ap2(self):
        return score(self.runtime, self.test, "ap2")

    def sampling(self):
        """Distance from mc-1000 on the first test images."""
        images = self.test.take(slice(self.images))
        for noise in (0, 0.001, 0.01):
            yardstick = Yardstick(self.runtime, images, 1000, noise)
            for method, calibration in (("ap1", "none"), ("ap2", "none"), ("ap2", "variance")):
                found = yardstick.measure(
                    score(self.runtime, images, method, calibration=calibration, input_variance=noise)
                )
                figures = ", ".join(f"{name} {distance}" for name, distance in found.items())
                print(f"  input_variance {noise}, {method}:{calibration}: {figures}")
            if not noise:
                for name in ("kl", "std"):
                    self.check(f"{name} as close as 100 samples", found[name].samples >= 100)

    def labels(self):
        """Quality of the one-pass methods on the 10,000 test images."""
        print(f"  temperatures {self.manifest.calibration.temperatures}")
        ap2, found = self._quality("ap2", self.ap2.probabilities), {}
        for method, calibration in (("ap2", "variance"), ("ap2", "none"), ("ap1", "full"), ("ap1", "none")):
            name = f"{method}:{calibration}".removesuffix(":full")
            scores = score(self.runtime, self.test, method, calibration=calibration)
            found[name] = self._quality(name, scores.probabilities)
        lost = found["ap2:none"]["accuracy"] - found["ap2:variance"]["accuracy"]
        self.check(
            "accuracy at least 93.5% and NLL at most 0.18", ap2["accuracy"] >= 0.935 and ap2["nll"] <= 0.18
        )
        self.check(f"matching costs at most 0.2 points of accuracy: {100 * lost:.2f}", lost <= 0.002)
        self.check("NLL below ap1 with no temperature", ap2["nll"] < found["ap1:none"]["nll"])
        self.check(f"NLL within {NLL_MARGIN} of ap1", ap2["nll"] <= found["ap1"]["nll"] + NLL_MARGIN)
        self.check("ECE at most 0.01", ap2["ece"] <= 0.01)
        print(f"  finding errors by ap2: {self._error_aurocs(self.ap2)}")
        print(f"  finding errors by ap1: {self._error_aurocs(score(self.runtime, self.test, 'ap1'))}")

    def _error_aurocs(self, scores):
        wrong = scores.probabilities.argmax(1) != self.test.labels
        doubts = all_doubts(scores) | {"novelty": scores.novelty}
        return ", ".join(f"{name} {auroc(d[~wrong], d[wrong]):.3f}" for name, d in doubts.items())

    def samples(self):
        """Quality of mc-100 on the 10,000 test images."""
        found = {
            name: self._quality(name, values) for name, values in self._sampled_probabilities(100).items()
        }
        nll = self._quality("ap2", self.ap2.probabilities)["nll"]
        least = min(figures["nll"] for figures in found.values())
        self.check(f"NLL within {NLL_MARGIN} of mc-100", nll <= least + NLL_MARGIN)

    def _quality(self, name, probabilities):
        figures = metrics.Judged(probabilities, self.test.labels).quality()
        print(f"  {name:13}", ", ".join(f"{key} {value:.4f}" for key, value in figures.items()))
        return figures

    def _sampled_probabilities(self, samples):
        """With and without the temperature, from one set of samples."""
        stem, body = (Session(self.bundle.graph(name), self.device) for name in ("mc-stem", "mc"))
        sampler = Sampler(body, chunk_rows(self.manifest.largest_activation, "cpu"))
        values = (
            {"input": x, **dict(zip(stem.output_names, stem.run({"input": x}), strict=True))}
            for x in self.test.inputs(self.manifest.preprocessing)
        )
        logits = np.concatenate([sampler.logits(batch, samples, 0) for batch in values])
        found = {}
        for suffix, temperature in (("", self.manifest.calibration.temperatures["mc"]), (":none", 1)):
            tallied = Classification(self.manifest).tally([logits.astype(np.float64) / temperature])
            found[f"mc-{samples}{suffix}"] = tallied["probabilities"]
        return found

    def sets(self):
        """The bundle's own sets on the test images; then every split of 2,401 of them into 2,400 and one."""
        probabilities, labels = self.ap2.probabilities, self.test.labels
        rows = np.arange(len(labels))
        for coverage in (0.95, 0.99):
            sets = Classification(self.manifest).sets(probabilities, "ap2", Options(coverage=coverage))
            found = sets[rows, labels].mean()
            text = f"coverage {coverage} within 1 point: {found:.2%}, with {sets.sum(1).mean():.3f} classes a set"
            self.check(text, abs(found - coverage) <= 0.01 and sets.any(1).all())
        scores, random = class_scores(probabilities)[rows, labels], np.random.default_rng(0)
        # Random splits would miss the request half of the time by chance, as the promise has almost no slack.
        groups = [np.sort(random.choice(scores, 2401, replace=False)) for _ in range(20)]
        accuracy = metrics.Judged(probabilities, labels).right.mean()
        for coverage in (0.8, 0.95, 0.99):
            found = np.mean(
                [g[i] <= threshold(np.delete(g, i), coverage) for g in groups for i in range(len(g))]
            )
            met = coverage <= found <= max(coverage, accuracy) + 0.01
            self.check(f"coverage {coverage} over splits: {found:.3%}", met)
        risks, confidences = metrics.Judged(probabilities, labels).risks(), probabilities.max(1)
        for least in (0.5, 0.7, 0.9, 0.99):
            answered = int((confidences >= least).sum())
            print(
                f"  confidence from {least}: {answered / len(rows):.1%} answered, {risks[answered - 1]:.2%} wrong"
            )

    def novelty(self):
        """Strange images against the test images."""
        familiar, shape = self.ap2.novelty, self.manifest.preprocessing.input_shape
        share = np.mean(familiar > UNFAMILIAR_ABOVE)
        self.check(f"about 1% of test images flagged: {share:.2%}", 0.005 <= share <= 0.015)
        digits = self._novelty(self.runtime, open_data(self.mnist).test.sources)
        area = auroc(familiar, digits)
        self.check(
            f"MNIST AUROC at least 0.98: {area:.4f}, {np.mean(digits > UNFAMILIAR_ABOVE):.1%} flagged",
            area >= 0.98,
        )
        strange = {
            "blank": [np.full(shape[1:], level, np.uint8) for level in range(256)],
            "inverted": list(255 - self.test.values[:1000, 0]),
            "noise": list(np.random.default_rng(0).integers(256, size=(1000, *shape[1:]), dtype=np.uint8)),
            "photos": [*load_sample_images().images, *(image_files(self.photos) if self.photos else [])],
        }
        for name, images in strange.items():
            flagged = self._novelty(self.runtime, images) > UNFAMILIAR_ABOVE
            self.check(f"{name} flagged: {flagged.sum()} of {len(flagged)}", flagged.mean() >= 0.99)

    def unseen(self):
        """A briefly trained model that never saw shirts or sandals."""
        with tempfile.TemporaryDirectory() as folder:
            self._write_images(Path(folder, "data"), 15_000, LEFT_OUT)
            training = ["--size", 28, "--epochs", 1, "--warm-start-epochs", 2, "--validation-share", 0.15]
            training.append("--no-input-noise")
            self._ap2(
                "train", "--data", f"{folder}/data", "--out", f"{folder}/model", "--effort", 0.1, *training
            )
            runtime = Runtime(open_bundle(resolve(f"{folder}/model")), self.device)
        names = np.array(self.data.test.labels)
        known = ~np.isin(names, list(LEFT_OUT))
        for method in ("ap2", "ap1"):
            novelty = self._novelty(runtime, self.data.test.sources, method)
            for name, least in LEFT_OUT.items():
                area, flagged = (
                    auroc(novelty[known], novelty[names == name]),
                    novelty > UNFAMILIAR_ABOVE,
                )
                text = f"{name} by {method}: AUROC {area:.3f}, {flagged[names == name].mean():.1%} flagged"
                if method == "ap2":
                    self.check(text, area >= least)
                else:
                    print(f"         {text}")

    def refit(self):
        """The time of `ap2 calibrate` on 6,000 image files."""
        with tempfile.TemporaryDirectory() as folder:
            self._write_images(Path(folder, "data"), 6000)
            start = time.monotonic()
            self._ap2(
                "calibrate",
                "--model",
                self.bundle.path,
                "--data",
                f"{folder}/data",
                "--out",
                f"{folder}/model",
            )
            seconds = time.monotonic() - start
        self.check(f"at most 600 s: {seconds:.0f} s with --threads {self.device.threads}", seconds <= 600)

    @staticmethod
    def _novelty(runtime, sources, method="ap2"):
        pixels = Images(sources, None).load(runtime.manifest.preprocessing, [])
        return score(runtime, pixels, method).novelty

    def _write_images(self, folder, count, without=()):
        images = self.data.main
        for index, (pixels, label) in enumerate(zip(images.sources[:count], images.labels, strict=False)):
            if label not in without:
                path = folder / label.replace("/", "_") / f"{index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)

    def _ap2(self, *words):
        command = [sys.executable, "-m", "ap2serve", *map(str, words), "--threads", str(self.device.threads)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


PARTS = ("labels", "sets", "novelty", "sampling", "samples", "unseen", "refit")


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--model", default=DEFAULT_MODEL, help="A bundle trained on Fashion-MNIST.")
@click.option("--mnist", default="mnist", help="MNIST's folder, if it is not to be downloaded.")
@click.option("--photos", type=click.Path(path_type=Path), help="More photos than scikit-learn's two.")
@click.option("--images", default=500, help="For the distance from sampling.")
@click.option("--threads", type=int)
def main(parts, **options):
    sys.stdout.reconfigure(line_buffering=True)
    checks = Checks(**options)
    for part in parts or PARTS:
        print(f"{part}: {getattr(checks, part).__doc__}")
        getattr(checks, part)()
    checks.exit()


if __name__ == "__main__":
    main()
