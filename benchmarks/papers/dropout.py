"""Tables 2, B.1 and 3 and Figure 3: All-CNN and ConvPool-CNN-C on CIFAR-10. At full size it needs a GPU."""

import json

import click
from matplotlib.figure import Figure

from ap2zoo.commands.common import zoo_command
from benchmarks.papers.dropout_runs import RUNS, measure, result_file
from benchmarks.papers.layer_tables import print_layers
from benchmarks.papers.runs import save_figure
from benchmarks.speed.report import print_header, print_row

# Table 3's NLL and accuracy, after standard and after analytic training.
PUBLISHED = {
    "AP1": ("0.434, 93.8%", "1.86, 94.0%"),
    "AP2, printed": ("0.311, 93.6%", "0.363, 94.0%"),
    "AP2 calibrated, printed": ("0.214, 93.7%", "0.194, 94.0%"),
    "MC-10": ("0.264, 93.5%", "0.546, 91.9%"),
    "MC-100": ("0.217, 93.7%", "0.281, 92.5%"),
    "MC-1000": ("0.210, 93.7%", "0.243, 92.6%"),
}


@click.command()
@click.option("--data", default="cifar10")
@click.option("--epochs", default=120)
@click.option("--search-epochs", default=5)
@click.option("--width", default=1.0)
@click.option("--batch-size", default=128)
@click.option("--images", type=int, help="For training and validation.  [default: all]")
@click.option("--test-images", type=int, help="[default: all]")
@click.option("--diagnosed-images", default=50)
@click.option("--samples", default=1000)
@click.option("--only", type=click.Choice(list(RUNS)), help="One run, so that several can share a GPU.")
@zoo_command
def main(only, **settings):
    """A run that has its result in build/papers is not repeated."""
    for name in [only] if only else RUNS:
        if not result_file(name).exists():
            measure(name, **settings)
    if only:
        return
    found = {name: json.loads(result_file(name).read_text()) for name in RUNS}
    for title, name in (("Table 2", "standard"), ("Table B.1", "convpool")):
        print_layers(title, found[name]["layers"], convs_before_noise=1)
    _print_quality(found)
    _draw_progress(found)


def _print_quality(found):
    print("Table 3")
    print_header("NLL, accuracy", "standard, published", "here", "analytic, published", "here")
    for method in found["standard"]["test"]:
        standard, analytic = (_cell(found[name]["test"][method]) for name in ("standard", "analytic"))
        published = PUBLISHED.get(method, ("", ""))
        print_row(method, published[0], standard, published[1], analytic)
    print("\nWithout dropout:", {method: _cell(quality) for method, quality in found["none"]["test"].items()})
    print("Learning rates:", {name: run["history"][0]["peak_learning_rate"] for name, run in found.items()})


def _cell(quality):
    return f"{quality['nll']:.3f}, {quality['accuracy']:.1%}"


def _draw_progress(found):
    figure = Figure((12, 3.4), layout="constrained")
    titles = {
        "validation_accuracy": "validation accuracy",
        "validation_nll": "validation NLL",
        "training_loss": "training loss",
    }
    labels = {
        "none": "no dropout",
        "standard": "standard dropout (AP1)",
        "analytic": "analytic dropout (AP2)",
    }
    panels = figure.subplots(1, 3)
    for axes, (field, title) in zip(panels, titles.items(), strict=True):
        for name, label in labels.items():
            history = found[name]["history"]
            axes.plot([entry["epoch"] for entry in history], [entry[field] for entry in history], label=label)
        axes.set(xlabel="epoch", title=title, yscale="log" if field == "training_loss" else "linear")
    panels[0].legend()
    save_figure(figure, "training")


if __name__ == "__main__":
    main()
