"""Falling back loudly, and refusing inputs that a kernel would read out of bounds."""

import logging
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ap2serve.backend import cpu_setups, load_check, native
from ap2serve.backend.sessions import Session
from ap2serve.errors import DeviceError
from tests.serve.backend.graphs import blocked, moment_network, one_op, run_kernel, sampling_network

IMAGES = {"image": np.random.default_rng(0).normal(size=(5, 3, 13, 11)).astype("f")}
needs_blocks = pytest.mark.skipif(cpu_setups.block_size() == 1, reason="no blocked layout on this CPU")


def test_a_sound_graph_loads_without_a_word(cpu, library, caplog, capfd):
    with caplog.at_level(logging.WARNING):
        session = Session(moment_network(16), cpu)
    assert session.kernels == library.kernels
    assert caplog.text == capfd.readouterr().err == ""


def test_a_session_keeps_neither_its_model_nor_its_reference(cpu, library, monkeypatch):
    references, open_session = [], load_check.open_session

    def watched(*arguments):
        references.append(weakref.ref(reference := open_session(*arguments)))
        return reference

    monkeypatch.setattr(load_check, "open_session", watched)
    model = moment_network(16)
    holders = sys.getrefcount(model)
    session = Session(model, cpu)
    assert [reference() for reference in references] == [None]
    assert sys.getrefcount(model) == holders
    session.run(IMAGES)


@needs_blocks
@pytest.mark.parametrize("build", [moment_network, sampling_network])
def test_a_wrong_block_size_is_caught(cpu, library, monkeypatch, caplog, build):
    wrong = cpu_setups.block_size() // 2
    monkeypatch.setattr(cpu_setups, "block_size", lambda: wrong)
    session = Session(build(32), cpu)
    assert (session.kernels, session.layout) == (library.kernels, "plain")
    assert "differs from that of the portable graph" in caplog.text


@needs_blocks
def test_without_a_temporary_folder_the_plain_layout_serves(cpu, library, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert Session(moment_network(16), cpu).layout == "plain"
    assert "missing" in caplog.text


def test_kernels_that_disagree_with_the_definition_are_not_used(cpu, library, caplog):
    model, feeds = one_op("FirstDropout", [np.full(9, 3, "f")], rate=0.5)
    (definition,) = (function for function in model.functions if function.name == "FirstDropout")
    definition.node[-1].op_type = "Add"
    session = Session(model, cpu)
    assert session.kernels == "onnx-functions"
    assert_array_equal(session.run(feeds)[0], 6)
    assert "falls back" in caplog.text


@pytest.mark.parametrize(("content", "cause"), [(None, "were not built"), (b"junk", "do not load")])
def test_without_the_library_the_functions_serve(cpu, library, monkeypatch, caplog, tmp_path, content, cause):
    expected = Session(moment_network(16), cpu).run(IMAGES)
    if content:
        (tmp_path / library.path.name).write_bytes(content)
    monkeypatch.setattr(native, "FOLDER", tmp_path)
    session = Session(moment_network(16), cpu)
    assert session.kernels == "onnx-functions"
    assert cause in caplog.text and "compiler" in caplog.text
    assert_allclose(session.run(IMAGES)[1], expected[1], rtol=1e-4)


def test_unknown_kernels_are_refused(cpu, monkeypatch):
    monkeypatch.setenv("AP2_KERNELS", "sse9")
    with pytest.raises(DeviceError, match=r"AP2_KERNELS=sse9.*onnx-functions"):
        Session(moment_network(16), cpu)


def test_threads_share_a_session(cpu, library):
    session = Session(moment_network(16), cpu)
    feeds = [{"image": IMAGES["image"][n : n + 1]} for n in range(5)] * 20
    with ThreadPoolExecutor(4) as pool:
        variances = [outputs[1] for outputs in pool.map(session.run, feeds)]
    assert_allclose(np.concatenate(variances), np.tile(session.run(IMAGES)[1], (20, 1, 1, 1)), rtol=1e-5)


def ones(*shape):
    return np.ones(shape, "f")


@pytest.mark.parametrize(
    ("op", "arrays", "attributes", "cause"),
    [
        ("Relu", [ones(9), ones(8)], {"alpha": 0.0, "dropout": 0.0}, "shapes"),
        ("Relu", [ones(9), ones(9)], {"alpha": 0.0, "dropout": 1.0}, "below 1"),
        ("Relu", [ones(9), ones(9)], {"dropout": 0.0}, "alpha"),
        ("Max", [ones(9), ones(9), ones(9), ones(1)], {}, "shapes"),
        ("MaxPool2x2", [ones(4, 4), ones(4, 4)], {}, "NCHW"),
        ("MaxPool2x2", [ones(1, 4, 2, 2)] * 2, {"block": 8}, "whole blocks"),
        ("MaxPool2x2", [ones(1, 6, 2, 2)] * 2, {"block": 3}, "power of two"),
        ("SampleDropout", [ones(3, 2), np.arange(2)], {"rate": 0.1, "site": 0}, "shapes"),
        ("SampleNormal", [ones(), np.arange(1)], {"site": 0}, "axis of samples"),
    ],
)
def test_kernels_refuse_malformed_nodes(cpu, library, op, arrays, attributes, cause):
    with pytest.raises(Exception, match=cause):
        run_kernel(cpu, library, op, arrays, **attributes)


def test_kernels_take_empty_tensors(cpu, library):
    assert run_kernel(cpu, library, "MaxPool2x2", [ones(2, 3, 1, 5)] * 2)[0].shape == (2, 3, 0, 2)
    assert run_kernel(cpu, library, "SampleNormal", [ones(0, 3), np.arange(0)], site=0)[0].shape == (0, 3)


@pytest.mark.parametrize("block", [4, 8, 16])
def test_kernels_take_the_block_sizes_of_other_cpus(cpu, library, block):
    x, keys = np.random.default_rng(0).normal(size=(5, 32, 15, 19)).astype("f"), np.arange(5)
    plain = run_kernel(cpu, library, "MaxPool2x2", [x, x * x])
    got = run_kernel(cpu, library, "MaxPool2x2", [blocked(x, block), blocked(x * x, block)], block=block)
    assert_allclose(got, [blocked(y, block) for y in plain], rtol=1e-5, atol=1e-5)
    (plain,) = run_kernel(cpu, library, "SampleDropout", [x, keys], rate=0.4, site=2)
    (got,) = run_kernel(
        cpu, library, "SampleDropout", [blocked(x, block), keys], rate=0.4, site=2, block=block
    )
    assert_array_equal(got, blocked(plain, block))
