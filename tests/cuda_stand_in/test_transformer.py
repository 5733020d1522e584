"""A calibrated transformer with noise in the last third of its blocks. `make` exports it beforehand."""

from pathlib import Path

import pytest

from ap2serve.backend.load_check import made_up_feeds
from ap2serve.backend.sessions import Session
from ap2serve.tasks import open_bundle
from tests.cuda_stand_in.serving import unchecked
from tests.cuda_stand_in.stand_in import recording

BUNDLE = Path(__file__).parents[2] / "build/tiny-vit/1"


@pytest.fixture(scope="module")
def runs(gpu):
    """For each graph: its session, and the calls of one run."""
    found = {}
    for graph in ("ap1", "ap2", "mc-stem", "mc"):
        model = open_bundle(BUNDLE).graph(graph)
        with unchecked():
            session = Session(model, gpu, max_rows=1)
        with recording() as calls:
            session.run(made_up_feeds(model, 1))
        found[graph] = session, calls
    return found


def test_only_inputs_and_outputs_cross_between_host_and_device(runs):
    for session, calls in runs.values():
        assert session.kernels == "cuda"
        assert len(calls.of("copy", "to-device")) <= len(session.input_names)
        assert len(calls.transfers) - len(calls.of("copy", "to-device")) == len(session.output_names)


def test_ap2_launches_at_most_twice_as_much_as_ap1(runs):
    (_, ap1), (_, ap2) = runs["ap1"], runs["ap2"]
    assert sum("Gelu" in call.name for call in ap2.ours) == 2
    assert len(ap2.launches) <= 2 * len(ap1.launches)
