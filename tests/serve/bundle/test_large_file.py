import shutil

import pytest

from ap2serve import Ap2Error, Predictor
from ap2serve.bundle import files
from tests.serve.helpers import SAMPLES, copy_bundle


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGE_BYTES", 100_000)
    return copy_bundle(tmp_path / "1")


def test_a_graph_that_loads_late_finds_its_weights_after_they_were_deleted(folder, predictor):
    loaded = Predictor.load(folder, threads=1)
    shutil.rmtree(folder)
    found, expected = (
        one.predict(SAMPLES[0], calibration="none").predictions[0] for one in (loaded, predictor)
    )
    assert found.variances == pytest.approx(expected.variances, abs=1e-6)


def test_weights_overwritten_in_place_reach_no_answer(folder, expected):
    loaded = Predictor.load(folder, threads=1)
    (folder / "weights.safetensors").write_bytes(bytes(2_000_000))
    assert loaded.predict(SAMPLES[0]).predictions[0].variances == pytest.approx(
        expected[0]["variances"], abs=1e-6
    )
    with pytest.raises(Ap2Error, match="has changed since it was opened"):
        loaded.predict(SAMPLES[0], calibration="none")
    with pytest.raises(Ap2Error, match="does not match its checksum"):
        Predictor.load(folder)
