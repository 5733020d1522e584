"""How far a bundle's AP2 is from the original torch model's own sampling. Nothing of ours draws these samples."""

import numpy as np
import torch
from torch import nn

from ap2serve.promises.scores import Scores
from ap2zoo.evaluation.fidelity import errors

_BATCH = 50


@torch.no_grad()
def sampled_logits(model, inputs, samples):
    """Shaped (images, samples, classes), with dropout on and batch norm on its running statistics."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):
            module.train()
    rows = torch.arange(len(inputs)).repeat_interleave(samples).split(_BATCH)
    logits = torch.cat([model(inputs[part].contiguous(memory_format=torch.channels_last)) for part in rows])
    model.eval()
    return logits.double().unflatten(0, (len(inputs), samples))


def scores_of(logits):
    probabilities = logits.softmax(2)
    # The unbiased variance is the kinder one to few samples.
    variances = probabilities.var(1).numpy()
    return Scores(
        probabilities=probabilities.mean(1).numpy(), variances=variances, logit_means=None, entropy=None
    )


def distances(runtime, model, inputs, reference_samples, rival_samples, counts):
    """KL and the error of the standard deviations, by method. Each count's figure is the mean over as many runs
    as the `rival_samples` allow, none of which the reference shares.
    """
    torch.manual_seed(1)
    logits = sampled_logits(model, torch.from_numpy(inputs), reference_samples + rival_samples)
    reference, rivals = scores_of(logits[:, :reference_samples]), logits[:, reference_samples:]
    methods = {"ap1": ("ap1", "none"), "ap2, uncalibrated": ("ap2", "none"), "ap2": ("ap2", "variance")}
    found = {
        name: errors(runtime.run(inputs, method, calibration=calibration), reference)
        for name, (method, calibration) in methods.items()
    }
    for count in counts:
        runs = [errors(scores_of(run), reference) for run in rivals.split(count, 1) if run.shape[1] == count]
        found[f"{count} samples"] = {key: np.mean([run[key] for run in runs]) for key in runs[0]}
    return found


@torch.no_grad()
def ap1_difference(runtime, model, inputs):
    expected = model.eval()(torch.from_numpy(inputs)).softmax(1).numpy()
    return np.abs(runtime.run(inputs, "ap1", calibration="none").probabilities - expected).max()


def show(title, found):
    cells = (
        f"{name}: " + ", ".join(f"{value:.3g}" for value in error.values()) for name, error in found.items()
    )
    print(f"\n{title} (KL, error of the standard deviations)", *cells, sep="\n  ", flush=True)
