"""A freshly fitted calibration, against the torch model's own dropout samples."""

import numpy as np
import torch
from scipy.special import rel_entr
from torch import nn

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2zoo.calibration.head import HeadInputs, amendments_for, blended, initial_head, spread_logits
from ap2zoo.calibration.matching import Problem, Steps, match_sampling
from ap2zoo.calibration.tied_head import tied_head
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.symbols import Recorder
from ap2zoo.moments.base import Moments
from ap2zoo.tasks.classification import SOFTMAX
from tests.zoo.models import export, runtime_of, sampled
from tests.zoo.shapes import CLASSES, bars, class_folders

MEAN, STD = 0.3, 0.2


def inputs_and_labels(count, seed):
    pixels, labels = bars(count, seed)
    return (torch.from_numpy(pixels[:, None]) / 255 - MEAN) / STD, torch.from_numpy(labels).long()


def briefly_trained():
    """Its units are strongly correlated, which the paper's AP2 ignores."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Dropout(0.3)),
        *(nn.Conv2d(8, 8, 3, stride=2), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()),
        *(nn.Linear(72, 32), nn.ReLU(), nn.Linear(32, len(CLASSES))),
    )
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(30):
        inputs, labels = inputs_and_labels(48, seed=100 + step)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
    return model


def test_a_fresh_fit_is_closer_to_sampling_than_a_hundred_samples_are(tmp_path):
    model, data = briefly_trained(), class_folders(tmp_path / "data", 600)
    version = export(model, tmp_path / "model", mean=MEAN, std=STD, calibration_data=data, effort=0.1)
    inputs = inputs_and_labels(60, seed=8)[0]
    truth = torch.cat([sampled(model, part, 2000).softmax(2) for part in inputs.split(10)], 1).numpy()

    def distances(probabilities, variances):
        """The KL divergence, and the error of the standard deviations."""
        errors = np.abs(np.sqrt(variances) - truth.std(0))
        return rel_entr(truth.mean(0), probabilities).sum(1).mean(), errors.mean()

    fitted = runtime_of(version).run(inputs.numpy(), "ap2", calibration="variance")
    of_a_hundred = np.mean([distances(run.mean(0), run.var(0)) for run in np.split(truth, 20)], 0)
    np.testing.assert_array_less(distances(fitted.probabilities, fitted.variances), of_a_hundred)


def test_with_no_data_the_variances_are_still_of_the_right_size(ap2, tmp_path):
    model, inputs = briefly_trained(), inputs_and_labels(30, seed=8)[0]
    version = export(model, tmp_path / "model", mean=MEAN, std=STD)
    truth, runtime = sampled(model, inputs, 500).softmax(2).std(0).sum(), runtime_of(version)
    raw, served = (
        runtime.run(inputs.numpy(), "ap2", calibration=level).variances for level in ("none", "full")
    )
    assert np.sqrt(raw).sum() < 0.7 * truth
    assert 0.8 * truth < np.sqrt(served).sum() < 1.25 * truth
    result = ap2("calibrate", "--model", version, "--data", tmp_path, "--keep-match")
    assert "never matched to sampling on real images" in result.stderr


def test_the_spread_of_the_logits_can_be_recorded_for_a_task_with_no_fused_op():
    torch.manual_seed(0)
    inputs = HeadInputs(torch.randn(5, 3), torch.rand(5, 3), torch.randn(5, 4))
    head = initial_head(inputs, torch.randn(5, 20, 3))
    head.shift_weight.normal_()
    recorder = Recorder()
    symbols = (recorder.input(name, ["images", part.shape[1]]) for name, part in inputs._asdict().items())
    mean, deviations = spread_logits(HeadInputs(*symbols), head)
    graph = recorder.finish("spread", {"centres": mean, "deviations": deviations})
    found = Session(graph, choose_device("cpu", 1)).run({k: v.numpy() for k, v in inputs._asdict().items()})
    for recorded, expected in zip(found, spread_logits(inputs, head), strict=True):
        np.testing.assert_allclose(recorded, expected, atol=1e-4)


def test_a_blend_of_heads_averages_their_amendments():
    torch.manual_seed(0)
    inputs = HeadInputs(torch.randn(5, 3), torch.rand(5, 3), torch.randn(5, 4))
    heads = [
        initial_head(inputs._replace(features=torch.randn(5, 4)), torch.randn(5, 20, 3)) for _ in range(2)
    ]
    for weight in (*heads[0].fitted(), *heads[1].fitted()):
        weight.normal_()
    first, second, both = (amendments_for(inputs, head)[0] for head in (*heads, blended(*heads, 0.3)))
    torch.testing.assert_close(both, 0.7 * first + 0.3 * second)


def test_noise_that_is_alike_in_all_images_moves_no_correlation():
    torch.manual_seed(0)
    features = torch.cat([torch.randn(9, 6), torch.rand(6).expand(9, -1)], 1)
    inputs = HeadInputs(torch.randn(9, 3), torch.rand(9, 3), features)
    network = trace(nn.Sequential(nn.Linear(6, 3)), (6,))
    tied = tied_head(network, inputs, initial_head(inputs, torch.randn(9, 20, 3)))
    tied.directions.normal_()
    assert amendments_for(inputs, tied.head())[0][..., 2:].abs().max() < 1e-4


def test_few_images_teach_how_the_logits_move_together():
    """With dropout before one linear layer the covariance is known. A free head learns none of it from so few."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(48, 4))
    network, inputs = trace(model, (48,)), torch.randn(160, 48).relu()
    with torch.no_grad():
        samples = model(inputs[:60, None].expand(-1, 200, -1))
    problem = Problem(network, {INPUT: Moments(inputs)}, None, samples)
    match = match_sampling(problem, SOFTMAX, Steps(10, 8, 600, 32))

    def correlations(deviations):
        return torch.stack([part @ part.T for part in nn.functional.normalize(deviations, dim=2)]).detach()

    truth = correlations(model[1].weight * inputs[60:, None])
    _, deviations = spread_logits(problem.head_inputs(torch.arange(60, 160), match.tuning, 100), match.head)
    assert (correlations(deviations) - truth).square().mean() < 0.7 * truth.var(0).mean()
