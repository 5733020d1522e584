"""`--precision`, on small models whose stems hold convolutions or matrices."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch import nn

from ap2serve.backend.devices import Device
from ap2serve.backend.ort import ONE_CORE
from ap2serve.backend.sessions import Session
from ap2serve.bundle import stem
from ap2serve.bundle.graphs import STEM
from ap2serve.errors import DeviceError, OptionError
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import class_scores
from ap2zoo.calibration.parts import calibration_parts
from ap2zoo.data.images import Pixels
from ap2zoo.data.sources import open_data
from ap2zoo.errors import ModelError
from ap2zoo.lowering.precision import in_int8, value_ranges
from ap2zoo.publish import precision
from ap2zoo.publish.assembly import VERIFIED_INPUTS
from ap2zoo.tasks.classification import SOFTMAX
from tests.zoo.models import export
from tests.zoo.shapes import CLASSES, class_folders
from tests.zoo.tiny_vit import Block, Transformer


def convolutional(*noise):
    first = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 300, 3), nn.ReLU()
    return nn.Sequential(*first, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *noise, nn.Linear(300, len(CLASSES)))


CASES = {
    "int8 convolutions": ("int8", lambda: convolutional(nn.Dropout(0.2))),
    "int8 matrices": ("int8", lambda: Transformer(Block(0, 0))),  # it gets a posterior
    "float16": ("float16", convolutional),
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("photos"), 60)


@pytest.fixture(scope="module", params=CASES)
def lowered(request, photos, tmp_path_factory):
    torch.manual_seed(0)
    kind, make = CASES[request.param]
    options = {"calibration_data": photos, "effort": 0.002, "input_noise": False, "precision": kind}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stem, "MIN_SHARED_WEIGHTS", 0)
        path = export(model := make(), tmp_path_factory.mktemp("model"), **options)
    return kind, model.eval(), Runtime(open_bundle(path), ONE_CORE)


def held_out_of(photos, manifest):
    return calibration_parts(open_data(photos), manifest.preprocessing, manifest.classes, 0).held_out


def test_it_is_near_the_model_but_not_the_same(lowered, photos):
    kind, model, runtime = lowered
    inputs = runtime.task.network_input(held_out_of(photos, runtime.manifest).values)
    expected = model(torch.from_numpy(inputs)).detach().numpy()
    error = np.abs(runtime.run(inputs, "ap1", calibration="none").logit_means - expected).max()
    assert 1e-6 < error < (0.05 if kind == "int8" else 0.003)
    assert runtime.task.info["precision"] == kind


def test_a_graph_alone_answers_an_image_alike_in_any_batch(lowered):
    session, inputs = Session(lowered[2].bundle.graph("ap2"), ONE_CORE), lowered[2].task.made_up_inputs(5)
    inputs[1:] *= 3
    alone, among = (
        session.run({"input": batch, "temperature": np.ones(1, np.float32)}, ["logit_means"])[0][0]
        for batch in (inputs[:1], inputs)
    )
    np.testing.assert_allclose(alone, among, atol=1e-6)


@pytest.mark.parametrize("lowered", ["float16"], indirect=True)
def test_a_cpu_runs_each_image_alone_in_float16_as_calibration_did(lowered, monkeypatch):
    runtime, sizes, run = lowered[2], [], lowered[2].stem.run
    monkeypatch.setattr(runtime.stem, "run", lambda feeds: sizes.append(len(feeds["input"])) or run(feeds))
    runtime.run(runtime.task.made_up_inputs(3), "mc-2")
    assert sizes == [1, 1, 1]


def test_no_pair_of_products_can_saturate_16_bits_where_there_is_no_vnni(lowered):
    tensors = lowered[2].bundle.graph(STEM).graph.initializer
    weights = [numpy_helper.to_array(t).astype(int) for t in tensors if t.data_type == TensorProto.INT8]
    assert bool(weights) == (lowered[0] == "int8")
    assert all(2 * 255 * np.abs(weight).max() < 2**15 for weight in weights)


def test_the_sets_are_fitted_to_the_served_answers(lowered, photos):
    manifest = (runtime := lowered[2]).manifest
    held_out = held_out_of(photos, manifest)
    scores = class_scores(runtime.run(held_out.values, "ap2").probabilities)
    served = np.sort(scores[np.arange(len(held_out)), held_out.labels])
    np.testing.assert_allclose(manifest.calibration.conformal_scores["ap2"], served, atol=1e-6)


@pytest.mark.parametrize("lowered", ["int8 convolutions"], indirect=True)
def test_a_gpu_refuses_int8_and_calibrating_keeps_it_unless_told(ap2, lowered, photos, tmp_path):
    bundle = lowered[2].bundle
    with pytest.raises(DeviceError, match="only a CPU"):
        Runtime(bundle, Device("cuda", "CUDAExecutionProvider", 1, "it was asked for"))
    command = "calibrate", "--model", bundle.path, "--data", photos, "--keep-match", "--effort", 0.002
    assert "int8 changes" in ap2(*command, "--out", tmp_path / "same").stderr
    assert open_bundle(tmp_path / "same/1").manifest.precision == "int8"
    ap2(*command, "--out", tmp_path / "exact", "--precision", "float32")
    assert open_bundle(tmp_path / "exact/1").manifest.precision == "float32"


def test_what_cannot_be_lowered_is_refused(photos, tmp_path):
    with pytest.raises(OptionError, match="calibration-data"):
        export(convolutional(nn.Dropout()), tmp_path, precision="int8")
    with pytest.raises(OptionError, match="before a model's first noise"):
        export(
            nn.Sequential(nn.Dropout(), convolutional()), tmp_path, calibration_data=photos, precision="int8"
        )
    large = convolutional()
    large[0].weight.data *= 1e5
    large[3].weight.data /= 1e5
    with pytest.raises(ModelError, match="float16 overflows"):
        export(large, tmp_path, calibration_data=photos, precision="float16")


@pytest.mark.parametrize(
    ("labelled", "changed", "refused"),
    [(True, 4, False), (True, 20, True), (False, 12, False), (False, 30, True)],
)
def test_only_a_clear_loss_is_refused(labelled, changed, refused):
    before = torch.tensor([[1.0, 0]] * 200)
    after = torch.cat([before[:changed].flip(1), before[changed:]])
    data = Pixels(np.zeros((200, 1, 1, 1), np.uint8), np.zeros(200, np.int64) if labelled else None)
    with pytest.raises(ModelError, match="Nothing was written") if refused else nullcontext():
        precision._judge("int8", before, after, data, SOFTMAX)


def test_calibration_runs_each_photo_through_a_large_stem_once(photos, tmp_path, monkeypatch):
    seen, run = Counter(), Session.run

    def counted(session, feeds, *names):
        if session.output_names[0] == "stem_0":
            seen.update(image.tobytes() for image in feeds["input"])
        return run(session, feeds, *names)

    monkeypatch.setattr(stem, "MIN_SHARED_WEIGHTS", 0)
    monkeypatch.setattr(Session, "run", counted)
    path = export(convolutional(), tmp_path, calibration_data=photos, effort=0.002, input_noise=False)
    manifest = open_bundle(path).manifest
    fitting, held_out, _ = calibration_parts(open_data(photos), manifest.preprocessing, manifest.classes, 0)
    images = [[x.tobytes() for x in manifest.preprocessing.normalise(p.values)] for p in (fitting, held_out)]
    unverified = {*images[0], *images[1]}.difference(images[0][:VERIFIED_INPUTS])
    assert {seen[image] for image in unverified} == {1}


def test_an_imported_graph_of_convolutions_and_matrix_products_keeps_its_means():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 20]>
        stem (float[images, 4, 6, 6] input) => (float[images, 8, 4, 5] out) {
            maps = Conv <group = 2> (input, kernel)
            product = MatMul (maps, matrix)
            out = Identity (product)
        }"""
    )
    random = np.random.default_rng(0)
    for name, shape in {"kernel": (8, 2, 3, 3), "matrix": (4, 5)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, "f"), name))
    images = 1 + random.standard_normal((64, 4, 6, 6), "f") / 4
    seen = value_ranges(model, images[:, None])
    blind = {name: found._replace(means=0 * found.means) for name, found in seen.items()}
    graphs = [next(in_int8(model, ranges)) for ranges in (seen, blind)]
    assert {"DequantizeLinear", "MatMulIntegerToFloat"} <= {node.op_type for node in graphs[0].graph.node}
    exact, found, uncorrected = (Session(g, ONE_CORE).run({"input": images})[0] for g in (model, *graphs))
    assert np.abs(found - exact).max() < 0.03 * np.abs(exact).max()
    assert (found - exact).mean((0, 1, 2)).std() < (uncorrected - exact).mean((0, 1, 2)).std() / 3
