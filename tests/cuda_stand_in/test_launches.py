"""What one image costs the GPU in each graph of the zoo, as the default setup runs it."""

from functools import cache

import pytest

from ap2serve.backend.load_check import made_up_feeds
from ap2serve.backend.sessions import Session
from ap2serve.tasks import open_bundle
from tests.cuda_stand_in.serving import unchecked
from tests.cuda_stand_in.stand_in import recording
from tests.serve.backend.zoo import BUNDLES, graphs_like


@cache
def one_run(bundle, graph, gpu):
    """The calls, and how many inputs and outputs there were to copy."""
    model = open_bundle(BUNDLES[bundle]).graph(graph)
    with unchecked():
        session = Session(model, gpu, max_rows=1)
    assert session.kernels == "cuda"
    with recording() as calls:
        outputs = session.run(made_up_feeds(model, 1))
    return calls, len(session.input_names), len(outputs)


@pytest.mark.parametrize(("bundle", "graph"), graphs_like("*"))
def test_only_inputs_and_outputs_cross_between_host_and_device(gpu, bundle, graph):
    calls, inputs, outputs = one_run(bundle, graph, gpu)
    assert len(calls.of("copy", "to-device")) <= inputs
    assert len(calls.transfers) - len(calls.of("copy", "to-device")) == outputs


@pytest.mark.parametrize("bundle", [bundle for bundle, _ in graphs_like("ap2")])
def test_ap2_launches_at_most_1_6_times_as_much_as_ap1(gpu, bundle):
    ap1, ap2 = (one_run(bundle, graph, gpu)[0] for graph in ("ap1", "ap2"))
    assert ap2.ours
    assert len(ap2.of("launch")) <= 1.6 * len(ap1.of("launch"))
    assert len(ap2.launches) <= 1.6 * len(ap1.launches)  # with fills and copies within the device
