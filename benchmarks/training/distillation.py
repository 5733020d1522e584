"""Puts a ResNet-18 that learned from `--unlabelled` photos beside an ensemble of four that had only the labels.

FOLDER holds the flowers. Each seed draws 300 labelled and 1,300 unlabelled ones, and the other 800 test. The student
and the members train at 128 pixels, by the defaults of `ap2 train`. The first seed also gives the plot, where the
teacher is the default model. Bundles and checkpoints are kept in build/training, so a run that was stopped goes on.
"""

from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from matplotlib.figure import Figure

from ap2serve.backend.ort import ONE_CORE
from ap2serve.bundle.files import resolve
from ap2serve.inference.bench import interleaved_medians
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.commands.common import zoo_command
from ap2zoo.commands.train import train
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.metrics import Judged
from ap2zoo.evaluation.scoring import score
from ap2zoo.ir.network import INPUT
from ap2zoo.lowering.precision import in_int8, value_ranges
from ap2zoo.lowering.stem import Stem, cpu_session
from ap2zoo.passes.simplify import simplify
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import backbones, loop
from ap2zoo.training.preparation import prepare
from ap2zoo.training.recipe import Recipe
from benchmarks.speed.report import print_header, print_row
from benchmarks.training.methods import MAX_ERROR, MEMBERS, without_dropout
from benchmarks.training.results import RESULTS, saved

LABELLED, UNLABELLED = 300, 1300
ARCH, SIZE = "timm/resnet18.a1_in1k", 128
PRECISIONS = ("float32", "int8")


class Draw:
    """Each model gives a function that answers the test photos, and one that runs a single image."""

    def __init__(self, flowers, seed):
        self.folder, self.seed, self.classes = RESULTS / "distillation" / str(seed), seed, flowers.classes
        rows = np.random.default_rng(seed).permutation(len(flowers.main))
        *given, self.test = map(flowers.main.take, np.split(rows, [LABELLED, LABELLED + UNLABELLED]))
        for name, images in zip(("labelled", "unlabelled"), given, strict=True):
            for file in images.sources:
                link = self.folder / name / (file.parent.name if name == "labelled" else "") / file.name
                link.parent.mkdir(parents=True, exist_ok=True)
                if not link.exists():
                    link.symlink_to(file.resolve())

    def teacher(self, precision):
        return self._served("teacher", precision)

    def student(self, precision):
        unlabelled = self.folder / "unlabelled"
        return self._served("student", precision, "--arch", ARCH, "--size", SIZE, "--unlabelled", unlabelled)

    def _served(self, name, precision, *options):
        """The two precisions are versions of one model, so that they share its checkpoint."""
        out = self.folder / name
        if not (version := out / str(1 + PRECISIONS.index(precision))).exists():
            given = "--data", self.folder / "labelled", "--out", out, "--seed", self.seed, *options
            arguments = *given, "--precision", precision, "--effort", 0.25, "--no-input-noise"
            train.main([*map(str, arguments), f"--threads={torch.get_num_threads()}"], standalone_mode=False)
        runtime = Runtime(open_bundle(resolve(version)), ONE_CORE)
        test = self.test.load(runtime.task.manifest.preprocessing, self.classes)
        return (
            lambda: Judged(score(runtime, test, "ap2").probabilities, test.labels),
            partial(runtime.run, runtime.task.made_up_inputs(1), "ap2"),
        )

    def ensemble(self, precision):
        data, recipe = open_data(self.folder / "labelled"), partial(Recipe.chosen, ARCH, LABELLED, size=SIZE)
        prepared = prepare(data, recipe(seed=self.seed))
        network, preprocessing, training, validation = prepared
        tuned = backbones.tuned_layers(network, recipe(), data.main)
        plain, members = prepared._replace(network=without_dropout(network)), []
        for member in range(MEMBERS):
            own = recipe(tuned, seed=MEMBERS * self.seed + member, dropout_mode="none")
            network = simplify(loop.train(plain, own, SOFTMAX, self.folder / "ensemble", keep_best=True))
            graph = (stem := Stem(network)).graph  # with no noise, the stem is the whole network
            if precision == "int8":
                graph = next(
                    in_int8(graph, value_ranges(graph, training.take(slice(32)).inputs(preprocessing, 1)))
                )
            members.append((cpu_session(graph), list(stem.shapes).index(network.output.name)))

        def run(inputs):
            return np.stack([session.run({INPUT: inputs})[at] for session, at in members], 2)

        def logits(pixels):
            return torch.from_numpy(np.concatenate([run(inputs) for inputs in pixels.inputs(preprocessing)]))

        def answers():
            temperature = fit_temperature(
                [(logits(validation), torch.from_numpy(validation.labels))], SOFTMAX
            )
            test = self.test.load(preprocessing, self.classes)
            return Judged((logits(test) / temperature).softmax(1).mean(2).numpy(), test.labels)

        return answers, partial(run, preprocessing.normalise(training.values[:1]))


def figures(answers):
    """The accuracy, the NLL, and the share that could be accepted in hindsight."""
    judged = answers()
    safe = np.flatnonzero(judged.risks() <= MAX_ERROR)
    return judged.right.mean(), judged.log_losses.mean(), (safe.max(initial=-1) + 1) / len(judged.right)


def plot(accepted, seconds, path):
    figure = Figure(figsize=(6.4, 3.6), layout="constrained", facecolor="white")
    axes = figure.subplots()
    for name, colour in (("teacher", "tab:grey"), ("student", "tab:red"), ("ensemble", "tab:blue")):
        points = [(1000 * seconds[name, precision], accepted[name, precision]) for precision in PRECISIONS]
        axes.plot(*np.transpose(points), "o-", color=colour, label=name)
        for precision, point in zip(PRECISIONS, points, strict=True):
            axes.annotate(precision, point, (0, 6), textcoords="offset points", color=colour, ha="center")
    axes.set(
        xscale="log", xlabel="milliseconds an image, on one thread", ylabel="accepted at 2%, in hindsight"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}".lstrip("0.")[0] in "25" else "")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", default=3)
@click.option("--out", default="docs/accepted-against-time.png")
@zoo_command
def main(folder, seeds, out):
    flowers, found, jobs = open_data(folder), {}, {}
    for seed in range(seeds):
        draw = Draw(flowers, seed)
        for precision in PRECISIONS[:1] if seed else PRECISIONS:
            for name in ("student", "ensemble") if seed else ("student", "ensemble", "teacher"):
                answers, job = getattr(draw, name)(precision)
                path = draw.folder / f"{name}-{precision}.pickle"
                found[seed, name, precision] = saved(path, partial(figures, answers))
                if not seed:
                    jobs[name, precision] = job
    seconds = interleaved_medians(jobs, 15)
    print_header("seed", "model", "precision", "accuracy", "NLL", "accepted", "ms")
    for (seed, *model), (accuracy, nll, accepted) in found.items():
        time = "" if seed else f"{1000 * seconds[tuple(model)]:.1f}"
        print_row(seed, *model, f"{accuracy:.1%}", f"{nll:.3f}", f"{accepted:.0%}", time)
    plot({model: found[0, *model][2] for model in jobs}, seconds, out)


if __name__ == "__main__":
    main()
