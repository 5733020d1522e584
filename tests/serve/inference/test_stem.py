"""The stem is shared by the methods of a request. The released fixture stands in for a backbone."""

import hashlib
import json
import shutil
import time

import numpy as np
import pytest

from ap2serve.backend import branches
from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.bulk.job import Job
from ap2serve.bundle import stem
from ap2serve.bundle.files import read_bundle, resolve
from ap2serve.bundle.graphs import MC, STEM
from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.inference import runtime
from ap2serve.inference.model import Model
from ap2serve.inference.options import parse_options
from ap2serve.tasks import open_bundle
from tests.surface import FIXTURES

CPU = choose_device("cpu", 1)


def shared(bundle, monkeypatch):
    monkeypatch.setattr(stem, "MIN_SHARED_WEIGHTS", 0)
    return Model(open_bundle(bundle.path), CPU)


def joined(bundle, monkeypatch):
    monkeypatch.setattr(runtime, "is_worth_joining", lambda model: True)
    model = shared(bundle, monkeypatch)
    assert isinstance(model.runtime.load(MC), branches.Branch)
    return model


@pytest.mark.parametrize("rewritten", [shared, joined])
@pytest.mark.parametrize(
    "source", [*(FIXTURES / name for name in ("bundle-v1", "bundle-v3", "regression-v1")), "cifar10"]
)
def test_sharing_changes_no_answer(source, rewritten, monkeypatch, caplog):
    bundle = open_bundle(resolve(source))
    whole, cut = Model(bundle, CPU), rewritten(bundle, monkeypatch)
    assert not caplog.records
    inputs = whole.task.made_up_inputs(5)
    for given in ({"compare": "ap1,mc-7"}, {"method": "mc-3"}, {"calibration": "none"}):
        options = parse_options({**given, "seed": 1}.items())
        expected, found = (model.answer(inputs, options).columns for model in (whole, cut))
        for method, columns in expected.items():
            assert found[method].keys() == columns.keys()
            for field, values in columns.items():
                if values.dtype == object:
                    assert found[method][field].tolist() == values.tolist()
                else:
                    np.testing.assert_allclose(found[method][field], values, 1e-3, 1e-5, err_msg=field)


def test_no_weight_of_the_stem_is_in_another_graph(monkeypatch):
    bundle = open_bundle(resolve("fashion-mnist"))
    first, *others = (bundle.outline(name) for name in (STEM, "ap1", "ap2", "ap2-raw"))

    def weights(model):
        return {tensor.name for tensor in model.graph.initializer if tensor.external_data}

    assert all(weights(first) & weights(model) for model in others)
    loaded = shared(bundle, monkeypatch).runtime
    for model in map(loaded._outline, ("ap1", "ap2", "ap2-raw")):
        assert not weights(first) & weights(model)
        assert "input" not in [value.name for value in model.graph.input]


def test_the_stem_runs_once_and_counts_in_every_methods_time(monkeypatch):
    model = shared(open_bundle(resolve("fashion-mnist")), monkeypatch)
    runs, run = [], Session.run

    def slowly(session, feeds):
        if "input" in feeds:
            runs.append(session)
            time.sleep(0.2)
        return run(session, feeds)

    monkeypatch.setattr(Session, "run", slowly)
    answers = model.answer(model.task.made_up_inputs(1), parse_options([("compare", "ap1,mc-2")]))
    assert len(runs) == 1
    assert min(answers.timings_ms.values()) >= 200


def test_only_large_matrices_with_no_convolution_are_joined(monkeypatch):
    perceptron, convolutional = (
        open_bundle(resolve(source)).outline(MC.name) for source in (FIXTURES / "regression-v1", "cifar10")
    )
    assert not branches.is_worth_joining(perceptron)
    monkeypatch.setattr(branches, "MIN_JOINED_WEIGHTS", 1)
    assert branches.is_worth_joining(perceptron)
    assert not branches.is_worth_joining(convolutional)


def test_migration_leaves_a_stored_job_its_fingerprint_and_says_where_the_noise_is(tmp_path):
    folder = shutil.copytree(FIXTURES / "bundle-v1/1", tmp_path / "1")
    fields = json.loads((folder / "manifest.json").read_text())
    fields["capabilities"]["dropout"] = False
    (folder / "manifest.json").write_text(json.dumps(fields))
    stored, opened = (
        read_bundle(folder, {"classification": ImageManifest}).manifest,
        open_bundle(folder).manifest,
    )
    assert (stored.noise, opened.noise) == ("dropout", "input") and opened.factorised
    text = stored.model_dump_json(exclude_defaults=True)
    assert Job.of(opened, parse_options([])).fingerprint == hashlib.sha256(text.encode()).hexdigest()
