"""Tiny models that transformers saved, against its own pipeline."""

import json
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import ap2zoo
from ap2serve import Predictor
from ap2serve.errors import Ap2Error
from ap2zoo.frontends.inputs import preprocessing_for
from ap2zoo.frontends.library_check import check_pictures
from ap2zoo.frontends.loading import open_source
from ap2zoo.frontends.source import LoadOptions
from tests.zoo.shapes import CLASSES, bars, class_folders

NAMES = dict(enumerate(["hen", "crane", "crane"]))
CROPPING = {"size": {"shortest_edge": 21}, "crop_size": {"height": 16, "width": 16}}
TRANSFORMER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def resnet(**options):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], id2label=NAMES, **options
    )
    return transformers.ResNetForImageClassification(config)


def saved(folder, model, processor="Bit", **settings):
    model.save_pretrained(folder)
    if processor:
        config = {"image_processor_type": f"{processor}ImageProcessor", **(settings or CROPPING)}
        (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return folder


def edit_config(folder, **fields):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))


def pictures():
    random = np.random.default_rng(1)
    sizes = [(50, width) for width in range(60, 72)] + [(90, 33), (7, 9)]
    return [Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in sizes]


PROCESSORS = {
    "Bit": CROPPING,
    "ViT": {"size": {"height": 16, "width": 20}},
    "ConvNext": {"size": {"shortest_edge": 16}, "crop_pct": 0.8},
    "DeiT": {"size": {"height": 21, "width": 21}, "crop_size": {"height": 16, "width": 16}},
    "Levit": CROPPING,
    "PoolFormer": CROPPING,
    "MobileViT": CROPPING,  # blue first, and no mean
    "EfficientNet": {"size": {"height": 16, "width": 16}},  # divides by the std twice
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_preprocessing_is_the_processor_s_own(kind, tmp_path):
    folder = saved(tmp_path, resnet(), kind, **PROCESSORS[kind])
    ours = preprocessing_for(open_source(folder, LoadOptions()), {})
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    for picture in pictures():
        np.testing.assert_allclose(
            ours.normalise(ours.pixels(picture)), processor(picture).pixel_values[0], atol=1e-4
        )


def test_a_crop_that_pads_is_refused_unless_a_resize_is_chosen(tmp_path, caplog):
    source = open_source(
        saved(tmp_path, resnet(), **CROPPING | {"size": {"shortest_edge": 12}}), LoadOptions()
    )
    with pytest.raises(Ap2Error, match=r"a bundle cannot \(BitImageProcessor.*--resize"):
        preprocessing_for(source, {})
    assert preprocessing_for(source, {"resize": 16}).resize == 16
    assert "other pixels" in caplog.text


def test_options_override_the_source(tmp_path):
    source = open_source(saved(tmp_path, resnet()), LoadOptions(size=(32, 32)))
    ours = preprocessing_for(source, {"input_shape": (3, 32, 32), "mean": 0.1, "resize": None})
    assert (ours.resize, ours.mean, ours.interpolation) == (42, (0.1, 0.1, 0.1), "bicubic")


def test_a_folder_without_a_processor_asks_for_the_options(tmp_path):
    source = open_source(
        saved(tmp_path, resnet(problem_type="multi_label_classification"), None), LoadOptions()
    )
    assert source.problem_type == "multi_label_classification"
    with pytest.raises(Ap2Error, match="Give --input-shape, --mean, --std"):
        preprocessing_for(source, {})


def test_a_saved_folder_answers_as_the_pipeline_does(tmp_path):
    model = resnet()
    model.classifier[1].weight.data *= 30
    folder = saved(tmp_path / "theirs", model)
    photos = class_folders(tmp_path / "photos", 120, ["hen", "crane (1)", "crane (2)"])
    version = ap2zoo.export(model=folder, out=tmp_path / "ours", calibration_data=photos, effort=0.02)
    predictor = Predictor.load(version)
    shown = [*pictures(), cutout := pictures()[0]]
    cutout.putalpha(cutout.getchannel("R"))
    reply = predictor.predict(shown, method="ap1", calibration="none")
    assert reply.classes == ["hen", "crane (1)", "crane (2)"]
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    theirs = transformers.pipeline(
        "image-classification", str(folder), image_processor=processor, device="cpu"
    )
    expected = [[answer["score"] for answer in answers] for answers in theirs(shown)]
    found = [sorted(answer.probabilities, reverse=True) for answer in reply.predictions]
    assert np.ptp(expected, axis=0).max() > 1e-2
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert predictor.predict(pictures()[:1]).predictions[0].prediction_set
    assert str(tmp_path) not in (version / "manifest.json").read_text()


def test_a_name_on_the_hub_is_exported_at_the_revision_asked_for(ap2, tmp_path, monkeypatch):
    repository, commit, model = tmp_path / "models--team--tiny", "a" * 40, resnet()
    folder = saved(repository / "snapshots" / commit, model)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    options = ["--arg", "revision=v2", "--noise", "head", "--no-input-noise", "--out", tmp_path / "out"]
    result = ap2("export", "hf/team/tiny", *options)
    assert result.exit_code == 0, result.output
    picture, processor = pictures()[0], transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    expected = model.eval()(**processor(picture, return_tensors="pt")).logits.softmax(1)[0].tolist()
    found = Predictor.load(tmp_path / "out").predict(picture, method="ap1").predictions[0]
    assert found.probabilities == pytest.approx(expected, abs=1e-4)


def test_a_backbone_is_not_exported_but_trained(ap2, tmp_path):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**TRANSFORMER, drop_path_rate=0.1, initializer_range=0.2)
    folder = saved(tmp_path / "theirs", transformers.Dinov2Model(config))
    refused = ap2("export", folder, "--out", tmp_path / "ours")
    assert (refused.exit_code, f"ap2 train --arch hf/{folder} " in refused.stderr) == (1, True), (
        refused.output
    )
    photos = class_folders(tmp_path / "photos", 300)
    options = ["--epochs", 15, "--learning-rate", 0.01, "--effort", 0.02]
    result = ap2("train", "--arch", f"hf/{folder}", "--data", photos, "--out", tmp_path / "ours", *options)
    assert result.exit_code == 0, result.output
    pixels, labels = bars(90, seed=5)
    answers = Predictor.load(tmp_path / "ours").predict(list(pixels)).predictions
    assert (
        np.mean([answer.label == CLASSES[label] for answer, label in zip(answers, labels, strict=True)]) > 0.5
    )


def test_an_adapter_is_never_ignored(tmp_path):
    (saved(tmp_path, resnet()) / "adapter_config.json").write_text("{}")
    for _ in ("beside its base model", "alone"):
        with pytest.raises(Ap2Error, match=r"LoRA.*merge_and_unload"):
            open_source(tmp_path, LoadOptions())
        (tmp_path / "config.json").unlink(missing_ok=True)


def test_weights_that_the_config_leaves_unused_are_refused(tmp_path):
    model = resnet()
    model.neck = torch.nn.Linear(16, 16)
    with pytest.raises(Ap2Error, match=r"unused: 'neck\.bias', 'neck\.weight'"):
        open_source(saved(tmp_path, model), LoadOptions())


def test_the_user_s_files_are_compared_with_the_library_s_pixels(tmp_path):
    source = open_source(saved(tmp_path, resnet()), LoadOptions())
    ours, picture, exif = preprocessing_for(source, {}), pictures()[0], Image.Exif()
    exif[274] = 6
    picture.save(turned := tmp_path / "turned.jpg", exif=exif)
    picture.putalpha(picture.getchannel("R"))
    picture.save(cutout := tmp_path / "cutout.png")
    check_pictures(source, ours, [turned, cutout])
    with pytest.raises(Ap2Error, match=r"other pixels of \S+turned"):
        check_pictures(replace(source, transform=lambda x: source.transform(x)[..., ::-1]), ours, [turned])
    with pytest.raises(Ap2Error, match=r"cutout\.png has transparency.*--background none"):
        check_pictures(source, preprocessing_for(source, {"background": (0, 0, 0)}), [turned, cutout])


def test_the_author_s_code_never_runs(tmp_path):
    folder = saved(tmp_path, resnet())
    (folder / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(
        folder, auto_map={"AutoConfig": "theirs.Config", "AutoModelForImageClassification": "theirs.Model"}
    )
    assert type(open_source(folder, LoadOptions()).model) is transformers.ResNetForImageClassification
    edit_config(folder, model_type="theirs")
    with pytest.raises(Ap2Error, match="code of its own"):
        open_source(folder, LoadOptions())
    with pytest.raises(Ap2Error):
        open_source(folder, LoadOptions({"trust_remote_code": True}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"model_type": "bert"}, {}, "does not classify images"),
        ({"depths": [2]}, {}, "do not fit its config"),
        ({}, {"dropot": 0.1}, "has no 'dropot'"),
    ],
)
def test_a_folder_that_gives_no_classifier_is_refused(fields, arguments, message, tmp_path):
    edit_config(saved(tmp_path, resnet()), **fields)
    with pytest.raises(Ap2Error, match=message):
        open_source(tmp_path, LoadOptions(arguments))
