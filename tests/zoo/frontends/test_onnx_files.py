"""ONNX files, as torch's two exporters write them, against the modules that they were made from."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper, parser
from torch import nn

from ap2serve import Predictor
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import Ap2Error
from ap2zoo.frontends.class_names import class_names
from ap2zoo.frontends.loading import open_source
from ap2zoo.frontends.pytorch.agreement import check_agreement
from ap2zoo.frontends.source import LoadOptions
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_plain
from ap2zoo.ops.opaque import GRAPH, STEM
from ap2zoo.publish.classifier import made_up_pictures
from tests.zoo.shapes import CLASSES, class_folders

SHAPE = (3, 8, 12)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def convnet(*head):
    torch.manual_seed(0)
    head = head or (Apply(lambda x: x.reshape(x.size(0), -1)), nn.Dropout(), nn.Linear(16 * 3 * 5, 3))
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.Mish(), *head).eval()


class Attending(nn.Module):
    """Its batch is not always the first axis, and its class token is a constant of the batch's size."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patches, self.token = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 1, 16))
        self.attention, self.head = nn.MultiheadAttention(16, 2), nn.Linear(16, 3)

    def forward(self, x):
        x = torch.cat([self.token.expand(1, len(x), 16), self.patches(x).flatten(2).permute(2, 0, 1)])
        return self.head(self.attention(x, x, x)[0][0])


def saved(model, folder, batch=None, example=None, **options):
    example = torch.zeros(batch or 2, *SHAPE) if example is None else example
    options = {"dynamo": False, "dynamic_axes": None if batch else {"x": [0]}} | options
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (example,), folder / "model.onnx", input_names=["x"], **options)
    return folder / "model.onnx"


def imported(path, size=None):
    return open_source(path, LoadOptions(size=size)).traced(SHAPE)


def loops(network):
    return bool(onnx.load_from_string(network.weights[f"{STEM}/{GRAPH}"].numpy().tobytes()).functions)


@torch.no_grad()
def assert_gives_the_logits(network, model, shape=SHAPE):
    assert [node.op for node in network.nodes[:2]] == ["opaque", "linear"]
    for count in (1, 5):
        x = torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(count)) / 64
        np.testing.assert_allclose(run_plain(network, {INPUT: x})["classifier"], model(x), atol=1e-5)


@pytest.mark.parametrize(("batch", "opset"), [(None, 17), (1, 9), (1, 13), (3, 11), (4, 20)])
def test_any_batch_and_opset_takes_any_number_of_images(batch, opset, tmp_path):
    network, _ = imported(saved(convnet(), tmp_path, batch, opset_version=opset))
    assert_gives_the_logits(network, convnet())
    assert not loops(network)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_transformer_with_a_fixed_batch_runs_in_a_loop(batch, tmp_path, capfd):
    network, _ = imported(saved(Attending(), tmp_path, batch))
    assert_gives_the_logits(network, Attending().eval())
    assert loops(network)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("make", [lambda: convnet(*POOLED["SqueezeNet"]()), Attending])
def test_one_command_gives_a_calibrated_bundle(make, ap2, tmp_path):
    model = nn.Sequential(make(), nn.Softmax(1))
    options = ["--classes", ",".join(CLASSES), "--mean", 0.5, "--std", 0.1, "--effort", 0.02]
    options += ["--data", class_folders(tmp_path / "photos", 120), "--out", tmp_path / "mine"]
    result = ap2("export", saved(model, tmp_path, 2), *options)
    assert result.exit_code == 0, result.output
    (tmp_path / "model.onnx").unlink()
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 12, 3), dtype=np.uint8)
    predictor = Predictor.load(tmp_path / "mine")
    plain = predictor.predict(list(pixels), method="ap1", calibration="none").predictions
    expected = model((torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.1).detach()
    np.testing.assert_allclose([answer.probabilities for answer in plain], expected, atol=1e-5)
    for method in ("ap2", "mc-10"):
        (answer,) = predictor.predict([pixels[0]], method=method).predictions
        assert min(answer.variances) > 0
    assert predictor.predict([pixels[0]]).predictions[0].prediction_set


def test_torch_s_new_exporter_and_its_external_data(tmp_path):
    path = saved(convnet(), tmp_path, 1, dynamo=True, external_data=True, verbose=False)
    network, _ = imported(path)
    assert_gives_the_logits(network, convnet())
    assert __file__.encode() not in network.weights[f"{STEM}/{GRAPH}"].numpy().tobytes()
    path.with_suffix(".onnx.data").unlink()
    with pytest.raises(Ap2Error, match="external data beside it"):
        imported(path)


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        (nn.Identity(), None),
        (nn.Softmax(1), "softmax"),
        (nn.LogSoftmax(1), "softmax"),
        (nn.Sigmoid(), "sigmoid"),
    ],
)
def test_a_file_and_a_module_say_how_they_end(last, ending, tmp_path):
    model = nn.Sequential(convnet(), last)
    traced = imported(saved(model, tmp_path, opset_version=11))
    assert_gives_the_logits(traced.network, convnet())
    assert (traced.ending, traced.network.output.op == "sigmoid") == (ending, ending == "sigmoid")
    module = nn.Sequential(nn.Flatten(), nn.Linear(288, 3), last)
    assert open_source(module, LoadOptions()).traced(SHAPE).ending == ending


def normed():
    norm = nn.BatchNorm1d(3)
    norm(torch.randn(4, 3) * 3 + 2)
    return norm


HEADS = {
    "convolution": lambda: (nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 3, 1), nn.Flatten()),
    "a window over the whole map": lambda: (nn.Conv2d(16, 3, (3, 5)), nn.Flatten()),
    "no bias": lambda: (nn.Flatten(), nn.Linear(240, 3, bias=False)),
    "MatMul and Add": lambda: (nn.Flatten(), nn.Unflatten(1, (1, 240)), nn.Linear(240, 3), nn.Flatten()),
    "scaled": lambda: (nn.Flatten(), nn.Linear(240, 3), normed(), Apply(lambda x: 2 * (x - 1) / 1.5)),
    "squeezed": lambda: (nn.AdaptiveAvgPool2d(1), Apply(lambda x: x.squeeze(3).squeeze(2)), nn.Linear(16, 3)),
}


@pytest.mark.parametrize("head", HEADS)
def test_the_last_layer_is_found(head, tmp_path):
    model = convnet(*HEADS[head]())
    assert_gives_the_logits(imported(saved(model, tmp_path, do_constant_folding=False)).network, model)


POOLED = {
    "SqueezeNet": lambda: (nn.Conv2d(16, 3, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    "a window": lambda: (nn.Conv2d(16, 3, 3, 2, 1), nn.AvgPool2d((2, 3)), nn.Flatten()),
    "a maximum": lambda: (nn.Conv2d(16, 3, 2), Apply(lambda x: x.amax((2, 3)) / 2)),
    "rectified scores": lambda: (nn.Flatten(), nn.Linear(240, 3), nn.ReLU()),
}
AFTER_THE_SCORES = {
    "a label": lambda x: x.argmax(1),
    "the best two": lambda x: x.softmax(1).topk(2),
    "percentages": lambda x: 100 * x.softmax(1),
    "exp of log": lambda x: x.log_softmax(1).exp(),
    "written out": lambda x: (e := (x - x.amax(1, keepdim=True)).exp()) / e.sum(1, keepdim=True),
    "log written out": lambda x: x - x.logsumexp(1, keepdim=True),
}


@torch.no_grad()
def assert_exports_as(path, model):
    source, x = open_source(path, LoadOptions()), torch.randn(5, *SHAPE)
    network = source.traced(SHAPE).network
    np.testing.assert_allclose(run_plain(network, {INPUT: x})[network.output.name], model(x), atol=1e-5)
    preprocessing = Preprocessing(input_shape=SHAPE, mean=(0.5,) * 3, std=(0.2,) * 3)
    check_agreement(source.model, network, preprocessing, made_up_pictures(preprocessing, 2), "softmax")


@pytest.mark.parametrize("head", POOLED)
def test_a_relu_and_a_pool_may_follow_the_last_layer(head, tmp_path):
    model = convnet(*POOLED[head]())
    assert_exports_as(saved(model, tmp_path), model)


@pytest.mark.parametrize("ending", AFTER_THE_SCORES)
def test_the_scores_are_found_behind_other_endings(ending, tmp_path):
    assert_exports_as(saved(nn.Sequential(convnet(), Apply(AFTER_THE_SCORES[ending])), tmp_path), convnet())


def test_the_scores_are_found_behind_a_dictionary_of_them(tmp_path):
    model = onnx.load(path := saved(nn.Sequential(convnet(), nn.Softmax(1)), tmp_path))
    scores = model.graph.output.pop()
    zipped = helper.make_node(
        "ZipMap", [scores.name], ["all"], domain="ai.onnx.ml", classlabels_int64s=[0, 1, 2]
    )
    model.graph.node.append(zipped)
    score = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    rows = helper.make_sequence_type_proto(helper.make_map_type_proto(onnx.TensorProto.INT64, score))
    model.graph.output.append(helper.make_value_info("all", rows))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, path)
    assert_exports_as(path, convnet())


def test_the_last_layer_may_be_the_only_one(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, SHAPE[1:]), nn.Flatten())
    assert_exports_as(saved(model, tmp_path), model)


@pytest.mark.parametrize("fed", [torch.float16, torch.float32])
def test_half_precision_weights_are_used_in_float32(fed, tmp_path):
    model = nn.Sequential(Apply(torch.Tensor.half), convnet().half())
    path = saved(model, tmp_path, example=torch.zeros(2, *SHAPE, dtype=fed))
    assert_exports_as(path, convnet().half().float())


def test_a_file_that_onnxruntime_converted_to_half_precision(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = saved(convnet(), tmp_path)
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    assert_exports_as(path, convnet().half().float())


def test_the_file_s_own_names_are_used_and_may_not_change_places(tmp_path):
    model = onnx.load(path := saved(convnet(), tmp_path))
    helper.set_model_props(
        model, {"labels": "{see the card", "names": str({0: "Red", 1: "green", 2: "blue"})}
    )
    onnx.save(model, path)
    source = open_source(path, LoadOptions())
    assert class_names(source, None) == ["Red", "green", "blue"]
    assert class_names(source, ["red", "grün", "blau"]) == ["red", "grün", "blau"]
    with pytest.raises(Ap2Error, match="'red' in another place"):
        class_names(source, ["blau", "green", "red"])


def test_channels_last_and_whole_levels(tmp_path):
    model = nn.Sequential(Apply(lambda x: x.permute(0, 3, 1, 2).float() / 64), convnet())
    path = saved(model, tmp_path, 1, torch.zeros(1, 8, 12, 3, dtype=torch.uint8))
    source = open_source(path, LoadOptions())
    assert source.preprocessing == {"input_shape": SHAPE, "mean": 0, "std": 1 / 255}
    x = torch.randint(256, (2, *SHAPE)).float()
    found = run_plain(source.traced(SHAPE).network, {INPUT: x - 1e-4})["classifier"]
    np.testing.assert_allclose(found, convnet()(x / 64).detach(), atol=1e-5)


def test_grey_images_with_no_channel_axis(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(96, 3))
    assert_gives_the_logits(
        imported(saved(model, tmp_path, 1, torch.zeros(1, 8, 12))).network, model, (1, 8, 12)
    )


def test_a_free_size_must_be_given_and_a_fixed_one_kept(tmp_path):
    model = convnet(*HEADS["convolution"]())
    path = saved(model, tmp_path, dynamic_axes={"x": [0, 2, 3]})
    with pytest.raises(Ap2Error, match="Give --input-shape"):
        imported(path)
    assert_gives_the_logits(imported(path, (9, 7)).network, model, (3, 9, 7))
    with pytest.raises(Ap2Error, match=r"takes \(any, 3, 8, 12\), not images of 9×7"):
        imported(saved(model, tmp_path), (9, 7))


def written(folder, inputs, body, opset=20):
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g ({inputs}) => (float[n, 3] y) {{ {body} }}'
    )
    model.graph.initializer.append(
        numpy_helper.from_array(np.arange(864, dtype="f4").reshape(288, 3) / 1e5, "w")
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


IMAGES, LINEAR = "float[n, 3, 8, 12] x", "f = Flatten(x) y = MatMul(f, w)"


def test_a_newer_opset_than_the_bundle_s(tmp_path):
    weight = torch.arange(864.0).reshape(288, 3) / 1e5
    assert_gives_the_logits(
        imported(written(tmp_path, IMAGES, LINEAR, 22)).network, lambda x: x.flatten(1) @ weight
    )


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        (IMAGES, "f = Flatten(x) z = MatMul(f, w) y = Sin(z)", "does not end in a linear layer: Sin"),
        (IMAGES, "g = com.microsoft.Gelu(x) f = Flatten(g) y = MatMul(f, w)", "'com.microsoft.Gelu'"),
        (IMAGES + ", float[n] age", LINEAR, "one input, the images, and has 'x', 'age'"),
        ("int32[n, 3, 8, 12] x", LINEAR, "int32"),
        ("float[n, 288] x", LINEAR, r"takes \(any, 288\)"),
        (IMAGES, "r = RandomUniformLike(x) f = Flatten(r) y = MatMul(f, w)", "evaluation mode"),
    ],
)
def test_what_is_no_classifier_is_refused(inputs, body, message, tmp_path):
    with pytest.raises(Ap2Error, match=message):
        imported(written(tmp_path, inputs, body))


@pytest.mark.parametrize("content", [None, b"version https://git-lfs.github.com/spec/v1", b""])
def test_a_file_that_is_no_model_is_refused(content, tmp_path):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(Ap2Error, match=r"model\.onnx cannot be read as an ONNX model"):
        imported(tmp_path / "model.onnx")
