"""Well-known architectures, unchanged, from export to a served answer."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import models, transforms

import ap2zoo
from ap2serve import Predictor
from ap2serve.tasks import open_bundle

SIDE, CLASSES = 64, list("abcde")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(73),
        transforms.CenterCrop(SIDE),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)


def vgg():
    """VGG-11 with its dense layers cut from 4096 units to 64, which spares 480 MB."""
    with torch.device("meta"):
        model = models.vgg11_bn()
    model.classifier[0], model.classifier[3] = nn.Linear(512 * 7 * 7, 64), nn.Linear(64, 64)
    model.classifier[6] = nn.Linear(64, len(CLASSES))
    model.features = models.vgg.make_layers(models.vgg.cfgs["A"], batch_norm=True)
    return model


def resnet(name):
    model = timm.create_model(name, pretrained=True, num_classes=len(CLASSES))
    return ap2zoo.insert_dropout(model, 0.05, after="layer*.act1")


ARCHITECTURES = {
    "resnet18": lambda: resnet("resnet18.a1_in1k"),
    "resnet50": lambda: resnet("resnet50.a1_in1k"),
    "mobilenet_v3": lambda: models.mobilenet_v3_small(num_classes=5),
    "efficientnet_b0": lambda: models.efficientnet_b0(num_classes=5),
    "vgg": vgg,
    "densenet121": lambda: models.densenet121(num_classes=5, drop_rate=0.1),
    "timm mobilenet_v3": lambda: timm.create_model(
        "mobilenetv3_large_100", num_classes=5, drop_path_rate=0.1
    ),
    "timm convnext": lambda: timm.create_model(
        "convnext_atto", num_classes=5, drop_path_rate=0.2, ls_init_value=0.5
    ),
    "timm vit": lambda: timm.create_model(
        "vit_tiny_patch16_224", num_classes=5, img_size=SIDE, depth=3, drop_rate=0.2
    ),
}


def photos(count):
    coarse = np.random.default_rng(5).integers(256, size=(count, 6, 8, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((121, 90), Image.Resampling.BICUBIC) for pixels in coarse]


def with_live_statistics(model):
    """An untrained network on default running statistics gives every image the same answer."""
    norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    inputs = torch.stack([TRANSFORM(photo) for photo in photos(24)])
    model(inputs + torch.randn_like(inputs) * torch.linspace(0, 1, 24).view(-1, 1, 1, 1))
    return model.eval()


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_an_architecture_exports_and_serves(name, tmp_path):
    torch.manual_seed(0)
    model = ARCHITECTURES[name]().eval()
    model = model if name.startswith("resnet") else with_live_statistics(model)
    noisy = name in ("resnet18", "mobilenet_v3", "efficientnet_b0", "timm convnext")  # it doubles the time
    options = {"mean": MEAN, "std": STD, "resize": 73, "input_noise": None if noisy else False}
    version = ap2zoo.export(model, tmp_path, input_shape=(3, SIDE, SIDE), classes=CLASSES, **options)
    predictor, pictures = Predictor.load(version), photos(2)
    assert open_bundle(version).manifest.capabilities.input_noise == noisy

    expected = model(torch.stack([TRANSFORM(picture) for picture in pictures])).softmax(1)
    assert (expected[0] - expected[1]).abs().max() > 1e-3
    found = [answer.probabilities for answer in predictor.predict(pictures, method="ap1").predictions]
    np.testing.assert_allclose(found, expected, atol=1e-4)

    # With no calibration, AP2 only has to be of the right size.
    ap2, sampled = (
        predictor.predict(pictures, method=method, seed=0).predictions for method in ("ap2", "mc-40")
    )
    ratio = np.sqrt(np.sum([a.logit_variances for a in ap2]) / np.sum([s.logit_variances for s in sampled]))
    assert 0.2 < ratio < 3
