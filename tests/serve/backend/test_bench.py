import json
import time

import pytest
from click.testing import CliRunner

from ap2serve.cli import main
from ap2serve.inference.bench import interleaved_medians


def test_jobs_take_turns_and_one_slow_turn_does_not_count(monkeypatch):
    clock, order = [0.0], []
    durations = {"a": iter([9, 1, 1, 50]), "b": iter([9, 3, 70, 3])}

    def job(name):
        order.append(name)
        clock[0] += next(durations[name])

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert interleaved_medians({"a": lambda: job("a"), "b": lambda: job("b")}, rounds=3) == {"a": 1, "b": 3}
    assert order == ["a", "b"] * 4


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", "--rounds", "1", "--threads", "1", *arguments])


def test_json_has_each_method_at_each_batch():
    reply = bench("--methods", "AP2, mc-3", "--batch", "1", "--batch", "2", "--format", "json")
    report = json.loads(reply.stdout)
    assert (report["model"], report["threads"]) == ("fashion-mnist", 1)
    rows = {(row["method"], row["batch"]): row for row in report["results"]}
    assert list(rows) == [(method, batch) for batch in (1, 2) for method in ("ap1", "ap2", "mc-3")]
    row = rows["mc-3", 2]
    assert row["times_ap1"] == pytest.approx(row["median_ms"] / rows["ap1", 2]["median_ms"])
    assert row["images_per_s"] == pytest.approx(2000 / row["median_ms"])


def test_the_table_names_the_kernels(monkeypatch):
    monkeypatch.setenv("AP2_KERNELS", "onnx-functions")
    lines = bench("--methods", "ap2", "--batch", "1").stdout.splitlines()
    assert "kernels: onnx-functions" in lines[0]
    assert [line.split()[0] for line in lines[2:]] == ["method", "ap1", "ap2"]


@pytest.mark.parametrize(("arguments", "cause"), [(["--methods", "ap3"], "ap3"), (["--model", "nil"], "nil")])
def test_bad_arguments_get_one_line(arguments, cause):
    reply = bench(*arguments)
    assert reply.exit_code == 1
    assert cause in reply.stderr and reply.stderr.count("\n") == 1
