import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import ap2zoo
from ap2serve import Ap2Error, Regressor
from ap2serve.tables.columns import Column
from ap2zoo.tables.perceptron import perceptron
from ap2zoo.tables.regression import ap2_outputs, fit_noise
from ap2zoo.tables.rows import Rows, Schema
from tests.serve.houses import HOUSES, INPUTS, NOISE, TARGETS, houses, write_houses

PREDICTED = ["--target", "price", "--target", "Heating"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_houses(tmp_path_factory.mktemp("table") / "houses.csv", 5000, seed=1)


@pytest.fixture(scope="module")
def model(ap2, table):
    result = ap2("train", "--data", table, *PREDICTED, "--out", table.parent / "houses", "--effort", 0.15)
    assert result.exit_code == 0, result.output
    return table.parent / "houses"


def test_training_finds_the_function_and_its_noise(model):
    regressor, (inputs, targets) = Regressor.load(model), houses(3000, seed=2)
    assert (regressor.inputs, regressor.targets) == (INPUTS, TARGETS)
    reply = regressor.predict(inputs)
    np.testing.assert_allclose(np.sqrt(((targets - reply.mean) ** 2).mean(0)), NOISE, rtol=0.1)
    np.testing.assert_allclose(np.sqrt(reply.variance.mean(0)), NOISE, rtol=0.12)
    assert (regressor.predict([5000, 100, 1950]).variance > 10 * reply.variance.mean(0)).all()


@pytest.mark.parametrize("method", ["ap1", "ap2", "mc-100"])
@pytest.mark.parametrize("coverage", [0.5, 0.95])
def test_intervals_keep_their_promise(model, method, coverage):
    inputs, targets = houses(3000, seed=3)
    interval = Regressor.load(model).predict(inputs, method=method, coverage=coverage, seed=0).interval
    held = ((interval[..., 0] <= targets) & (targets <= interval[..., 1])).mean(0)
    error = np.sqrt(coverage * (1 - coverage) * (1 / 500 + 1 / 3000))  # 500 rows were held out
    np.testing.assert_allclose(held, coverage, atol=3 * error)


def test_evaluate_agrees_with_scipy(ap2, model, tmp_path):
    data, (inputs, targets) = write_houses(tmp_path / "test.csv", 200, seed=4), houses(200, seed=4)
    found = json.loads(ap2("evaluate", "--model", model, "--data", data, "--format", "json").stdout)[
        "methods"
    ]
    reply = Regressor.load(model).predict(inputs)
    expected = stats.norm.logpdf(targets, reply.mean, np.sqrt(reply.variance)).mean(0)
    assert [found["ap2"][name]["log_likelihood"] for name in TARGETS] == pytest.approx(expected)
    assert f"{expected[0]:.3f}" in ap2("evaluate", "--model", model, "--data", data).stdout
    assert "for classifiers" in ap2("evaluate", "--model", model, "--data", data, "--format", "html").output


def test_recalibration_follows_noisier_data_and_keeps_the_means(ap2, tmp_path):
    inputs, targets = houses(2000, seed=5)
    targets += np.random.default_rng(0).normal(0, 10 * NOISE, targets.shape)
    header = ",".join(TARGETS + INPUTS[::-1])
    np.savetxt(
        tmp_path / "new.csv", np.hstack([targets, inputs[:, ::-1]]), delimiter=",", header=header, comments=""
    )
    result = ap2("calibrate", "--model", HOUSES, "--data", tmp_path / "new.csv", "--out", tmp_path / "new")
    assert result.exit_code == 0, result.output
    before, after = (Regressor.load(path).predict(inputs) for path in (HOUSES, tmp_path / "new"))
    np.testing.assert_allclose(after.mean, before.mean, rtol=1e-5)
    np.testing.assert_allclose(np.sqrt(after.variance.mean(0)), 10 * NOISE, rtol=0.1)


def test_the_fit_recovers_a_known_scale_and_tau():
    network, generator = perceptron(1, [4], 1, seed=0), torch.Generator().manual_seed(0)
    inputs = 5 * torch.randn(40_000, 1, generator=generator)
    mean, variance = ap2_outputs(network, inputs).values()
    inverse_tau = 2 * variance.mean().item()
    targets = mean + (3 * variance + inverse_tau).sqrt() * torch.randn(mean.shape, generator=generator)
    noise, _ = fit_noise(network, [1.0], inputs, targets)
    assert noise.dropout_scale + noise.inverse_tau == pytest.approx([3, inverse_tau], rel=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([*PREDICTED, "--epochs", 3], "--epochs is for classifiers"),
        ([*PREDICTED, "--hidden", "50,x"], "--hidden takes"),
        ([*PREDICTED, "--dropout", 0], "above 0"),
        (["--target", "cost"], "no column 'cost'"),
        ([*PREDICTED, *(word for name in INPUTS for word in ("--ignore", name))], "no column left"),
        (["--hidden", 10], "needs --target"),
        (PREDICTED, "at least 60 rows"),
    ],
)
def test_train_refuses(ap2, tmp_path, options, words):
    result = ap2(
        "train", "--data", write_houses(tmp_path / "few.csv", 59, 0), "--out", tmp_path / "out", *options
    )
    assert (result.exit_code, words in result.output) == (1, True), result.output


@pytest.mark.parametrize(("unit", "words"), [(0, "in every row"), (1e-200, "its unit"), (1e20, "its unit")])
def test_a_target_with_no_usable_spread_is_refused(unit, words):
    inputs, targets = houses(10, seed=0)
    with pytest.raises(Ap2Error, match=words):
        Schema.fitted(
            *([Column(name=name) for name in names] for names in (INPUTS, TARGETS)),
            Rows(inputs, targets * unit),
        )


class Squeezing(nn.Module):
    def __init__(self, rate):
        super().__init__()
        torch.manual_seed(0)
        self.hidden = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Tanh())
        self.dropout, self.last = nn.Dropout(rate) if rate else nn.Identity(), nn.Linear(16, 1)

    def forward(self, x):
        return self.last(self.dropout(self.hidden(x))).squeeze(-1)


def export(module, out, **changes):
    inputs, targets = houses(100, seed=6)
    data = dict(zip(INPUTS + TARGETS, np.hstack([inputs, targets]).T, strict=True))
    scales = {"mean": [100, 3, 1960], "std": [50, 2, 30], "target_mean": 7, "target_std": 4}
    named = {"inputs": INPUTS, "targets": ["heating"], "calibration_data": data}
    return ap2zoo.export_regression(module, out, **(named | scales | changes))


def test_an_exported_module_has_its_closed_form_moments(tmp_path):
    module, inputs = Squeezing(0.2), houses(6, seed=7)[0]
    reply = Regressor.load(export(module, tmp_path)).predict(inputs, calibration="none")
    assert module.training
    with torch.no_grad():
        x = torch.tensor((inputs - [100, 3, 1960]) / [50, 2, 30]).float()
        terms = module.eval().hidden(x) * module.last.weight
        np.testing.assert_allclose(reply.mean[:, 0], 4 * module(x) + 7, rtol=1e-5)
    np.testing.assert_allclose(reply.variance[:, 0], 4**2 * terms.square().sum(1) * 0.2 / 0.8, rtol=1e-4)


def test_export_is_told_the_encoding_and_reads_truths(tmp_path):
    rows = "".join(f"{n},{n % 2 == 0},1950,{n % 9}\n" for n in range(60))
    (path := tmp_path / "rows.csv").write_text("площадь,лифт,год,heating\n" + rows, "cp1251")
    named = {"inputs": ["площадь", "лифт", "год"], "calibration_data": path}
    version = export(
        Squeezing(0.2), tmp_path / "out", data_options=ap2zoo.DataOptions(encoding="cp1251"), **named
    )
    said, counted = Regressor.load(version).predict([[50, "true", 1950], [50, 1, 1950]]).mean
    assert said == pytest.approx(counted)


@pytest.mark.parametrize(
    ("module", "changes", "words"),
    [
        (Squeezing(0), {}, "no dropout"),
        (Squeezing(0.2), {"targets": TARGETS}, "1 output, but 2 targets"),
        (Squeezing(0.2), {"std": [1, 2]}, "one for each"),
        (Squeezing(0.2), {"target_std": 0}, "std of the targets"),
        (Squeezing(0.2), {"targets": ["area"]}, "called 'area'"),
        (nn.Sequential(nn.Dropout(), nn.Linear(3, 2), nn.Softmax(1)), {"targets": TARGETS}, "softmax"),
    ],
)
def test_export_refuses(tmp_path, module, changes, words):
    with pytest.raises(Ap2Error, match=words):
        export(module, tmp_path, **changes)
    assert not list(tmp_path.iterdir())
