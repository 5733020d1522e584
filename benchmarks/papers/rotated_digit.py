"""The slides' rotated digit: a 1 is turned on its side, under the zoo's `mnist` model."""

import click
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ap2serve import Predictor
from ap2zoo.data.sources import open_data
from benchmarks.papers.runs import save_figure
from benchmarks.speed.report import print_header, print_row

ANGLES = np.linspace(0, 90, 12)
_SAMPLES = 100
_METHODS = ("ap2", f"mc-{_SAMPLES}")


@click.command()
@click.option("--data", default="mnist")
@click.option("--model", default="mnist")
def main(data, model):
    test = open_data(data).test
    digit = Image.fromarray(test.sources[test.labels.index("1")])
    pictures = [digit.rotate(-angle, Image.Resampling.BILINEAR) for angle in ANGLES]
    predictor = Predictor.load(model)
    ap1 = predictor.predict(pictures, method="ap1", calibration="none").predictions
    ap2, sampled = (
        predictor.predict(pictures, method=method, calibration="variance", seed=0).predictions
        for method in _METHODS
    )
    print_header(
        "angle", "ap1", *(f"{method}: label, probability ± spread" for method in _METHODS), "novelty"
    )
    for angle, plain, *others in zip(ANGLES, ap1, ap2, sampled, strict=True):
        cells = (f"{p.label}, {p.confidence:.2f} ± {p.variances[p.class_index] ** 0.5:.2f}" for p in others)
        print_row(
            f"{angle:.0f}°", f"{plain.label}, {plain.confidence:.2f}", *cells, f"{others[0].novelty:.2f}"
        )
    _draw(pictures, ap2, sampled)


def _draw(pictures, ap2, sampled):
    figure = Figure((10, 3.8), layout="constrained")
    panels = figure.subplots(2, 2, height_ratios=(8, 1)).T
    classes = np.argsort(np.sum([p.probabilities for p in sampled], 0))[:-4:-1]
    fields = {"logit": ("logit_means", "logit_variances"), "probability": ("probabilities", "variances")}
    steps = np.arange(len(pictures))
    for (axes, strip), (title, names) in zip(panels, fields.items(), strict=True):
        for colour, index in enumerate(classes):
            mean, variance = (np.array([getattr(p, name)[index] for p in ap2]) for name in names)
            axes.plot(steps, mean, color=f"C{colour}", label=f"class {index}")
            axes.fill_between(
                steps, mean - variance**0.5, mean + variance**0.5, color=f"C{colour}", alpha=0.2
            )
            mean, variance = (np.array([getattr(p, name)[index] for p in sampled]) for name in names)
            axes.errorbar(steps, mean, variance**0.5, fmt=".", color=f"C{colour}")
        axes.set(
            title=f"{title} ± σ: AP2 (band), {_SAMPLES} samples (bars)",
            xticks=[],
            xlim=(-0.5, len(steps) - 0.5),
        )
        strip.imshow(np.hstack(pictures), cmap="gray_r", aspect="auto")
        strip.set_axis_off()
    panels[0][0].legend()
    save_figure(figure, "rotated-digit")


if __name__ == "__main__":
    main()
