"""`ap2 diagnose`."""

import json
from dataclasses import asdict

import click
import numpy as np
import torch

from ap2serve.bundle.files import resolve
from ap2serve.errors import OptionError
from ap2serve.flags import device_option, format_option, model_option, seed_option
from ap2serve.inference.options import parse_options
from ap2serve.tasks import open_bundle
from ap2serve.text import counted
from ap2zoo.commands.common import DATA_HELP, torch_device, zoo_command
from ap2zoo.commands.reading import data_options
from ap2zoo.data.images import Images
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation import layers
from ap2zoo.ir.storage import read_network
from ap2zoo.lowering.graphs import noisy_input
from ap2zoo.moments.base import Moments
from ap2zoo.tasks.choice import image_task


@click.command()
@model_option
@click.option("--data", required=True, help=f"{DATA_HELP} Labels are not needed.")
@click.option("--images", type=click.IntRange(1, 10_000), default=20, help="How many, chosen at random.")
@click.option("--samples", type=click.IntRange(2), default=1000, help="Of each image.")
@click.option("--input-variance", type=float, default=0.0, help="Of pixel noise, on a scale of 0 to 1.")
@click.option("--paper", is_flag=True, help="Use the approximations as the paper prints them.")
@format_option("table", "json", default="table")
@seed_option
@data_options
@device_option
@zoo_command
def diagnose(
    model: str,
    data: str,
    reading: DataOptions,
    images: int,
    samples: int,
    input_variance: float,
    paper: bool,
    form: str,
    seed: int,
    device: str,
) -> None:
    """Compare uncalibrated AP1 and AP2 with sampling, layer by layer."""
    noise, device = parse_options([("input_variance", input_variance)]).input_variance, torch_device(device)
    bundle = open_bundle(resolve(model), "image")
    manifest, preprocessing = bundle.manifest, bundle.manifest.preprocessing
    if noise and not manifest.capabilities.input_noise:
        raise OptionError(f"{manifest.name} does not offer input noise. Leave out --input-variance.")
    if not noise and not manifest.capabilities.dropout:
        raise OptionError(f"{manifest.name} has no dropout, so all samples are alike. Give --input-variance.")
    task = image_task(manifest.task)
    opened = open_data(data, reading, multilabel=task.several_labels)
    unlabelled = Images((opened.test or opened.validation or opened.main).sources, None)
    chosen = unlabelled.take(np.random.default_rng(seed).permutation(len(unlabelled))[:images])
    clean = torch.from_numpy(preprocessing.normalise(chosen.load(preprocessing, ()).values))
    inputs = noisy_input(clean, torch.tensor(noise), preprocessing) if noise else Moments(clean)
    torch.manual_seed(seed)
    inputs = inputs.map(lambda x: x.to(device))
    found = layers.diagnose(read_network(bundle), inputs, samples, task.likelihood, paper=paper)
    name = f"{manifest.name}/{manifest.version}"
    if form == "json":
        click.echo(
            json.dumps({"model": name, "images": len(clean), "samples": samples, **asdict(found)}, indent=2)
        )
    else:
        title = f"{name} on {counted(len(clean), 'image')}, against {samples} samples an image"
        click.echo(found.table(title, task.likelihood.name))
