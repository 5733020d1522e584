import numpy as np

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.bundle import stem
from ap2serve.bundle.files import resolve
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.scoring import score


def test_the_yardsticks_runs_share_the_stem_and_give_what_each_would_alone(monkeypatch):
    monkeypatch.setattr(stem, "MIN_SHARED_WEIGHTS", 0)
    runtime = Runtime(open_bundle(resolve("mnist")), choose_device("cpu", 1))
    data = Pixels(runtime.task.made_up_inputs(40), None)
    alone = score(runtime, data, "mc-30", calibration="none", seed=1)
    run, stem_rows = Session.run, []

    def counted(session, feeds):
        if session is runtime.stem:
            stem_rows.append(len(feeds["input"]))
        return run(session, feeds)

    monkeypatch.setattr(Session, "run", counted)
    np.testing.assert_array_equal(Yardstick(runtime, data, 30).reference.probabilities, alone.probabilities)
    assert sum(stem_rows) == 40
