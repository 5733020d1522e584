import pytest

from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import Classification
from ap2zoo.evaluation.plan import _more_labels
from tests.serve.decisive import RULE, decisive_bundle


@pytest.mark.parametrize(("images", "would_help"), [(1000, True), (19_000, False)])
def test_it_asks_for_no_more_labels_than_calibration_can_use(tmp_path, images, would_help):
    rule = RULE | {"max_errors": [0.03, 0.05, 0.2], "accepted": [99, 350, 400], "images": images}
    task = Classification(open_bundle(decisive_bundle(tmp_path / "1", decisions={"ap2": rule})).manifest)
    (row,) = _more_labels(task, "ap2", {})
    assert (row["promise"], row["items"] is not None) == ("max_error=0.02", would_help)
