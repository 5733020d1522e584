"""The GPU report, as far as it goes with no GPU, so that it still runs when one is at hand."""

import io
import sys

import onnx
import pytest
from click.testing import CliRunner

from benchmarks.speed.gpu import kernels_alone, passes
from benchmarks.speed.gpu.__main__ import Report
from tests.cuda_stand_in.serving import unchecked
from tests.cuda_stand_in.stand_in import configured
from tests.serve.backend.zoo import BUNDLES


@pytest.fixture(scope="module")
def carrier(tmp_path_factory):
    return kernels_alone.Carrier(tmp_path_factory.mktemp("carrier"), repeats=0)


@pytest.mark.parametrize("bundle", BUNDLES)
@pytest.mark.parametrize("computing", [True, False])
def test_our_kernels_alone_give_a_whole_models_numbers(carrier, bundle, computing):
    """The standard ops run on the CPU provider here, so these numbers do mean something."""
    for graph in ("ap2", "mc"):
        with configured(compute=computing):
            ((_, error, launches),) = kernels_alone.check(
                carrier, onnx.load(BUNDLES[bundle] / f"{graph}.onnx"), [1]
            )
        assert launches and (error < 1e-4) == computing


@pytest.mark.parametrize(
    ("words", "row"),
    [(["memory"], "| loading mnist/2 |"), (["targets", "built-in"], "| mc-100 / ap2 at batch 64 |")],
)
def test_the_checks_of_passes_write_their_tables(words, row):
    with unchecked():
        assert row in CliRunner().invoke(passes.main, words, catch_exceptions=False).output


def test_a_check_that_hangs_or_lacks_a_package_costs_only_itself():
    report = Report(file := io.StringIO(), seconds=600)
    scripts = {"hangs": "import time; print('so far', flush=True); time.sleep(600)", "lacks": "import absent"}
    for name, script in (scripts | {"fails": "raise SystemExit(1)", "passes": ""}).items():
        report.run(name, [sys.executable, "-c", script], 3 if name == "hangs" else 60)
    outcomes = [outcome.partition(",")[0] for outcome in report.outcomes.values()]
    assert outcomes == ["**out of time**", "not run: it needs absent", "**failed**", "passed"]
    assert "so far" in file.getvalue()
