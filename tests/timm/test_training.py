"""`ap2 train` on pretrained backbones."""

import numpy as np
import pytest
import timm
from click.testing import CliRunner
from PIL import Image

from ap2serve import Predictor
from ap2serve.cli import main
from ap2zoo.ir.anatomy import noise_sources
from ap2zoo.training import backbones
from ap2zoo.training.freezing import trained_nodes
from ap2zoo.training.recipe import Recipe
from tests.timm.models import RESNET, saved_locally

COLOURS = {"1": (200, 40, 40), "2": (40, 200, 40), "10": (40, 40, 200)}


def photo(colour, random):
    """Each colour has its own stripes too, since an ImageNet backbone's last layers make little of colour."""
    rows, columns = np.indices((8, 8))
    stripes = (rows, columns, rows + columns)[np.argmax(colour)][..., None] % 2
    blots = random.normal(120, 30, (8, 8, 1))  # they alone give the brightness, or all would be one item
    coarse = (stripes * (colour - np.mean(colour)) + blots).clip(0, 255).astype(np.uint8)
    return Image.fromarray(coarse).resize(tuple(random.integers(20, 150, 2)))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Mixed sizes and formats, numeric class names, unbalanced classes."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for (name, colour), count in zip(COLOURS.items(), (90, 30, 9), strict=True):
        (folder / name).mkdir()
        for index in range(count):
            photo(colour, random).save(folder / name / f"{index}.{'png' if index % 3 else 'jpg'}")
    return folder


def train(photos, out, *options):
    words = [
        "train",
        "--data",
        photos,
        "--out",
        out,
        "--effort",
        0.001,
        "--no-input-noise",
        "--size",
        64,
        *options,
    ]
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def assert_tells_the_colours(out):
    random = np.random.default_rng(1)
    reply = Predictor.load(out).predict([photo(colour, random) for colour in COLOURS.values()])
    assert reply.classes == [answer.label for answer in reply.predictions] == list(COLOURS)
    assert all(min(answer.logit_variances) > 0 for answer in reply.predictions)


def test_photos_become_a_served_model(photos, tmp_path):
    result = train(photos, tmp_path, "--arch", f"timm/{RESNET}", "--balance", "--epochs", 10)
    assert result.exit_code == 0, result.output
    assert_tells_the_colours(tmp_path)


def test_a_transformer_trains_its_last_block(photos, tmp_path):
    arch = saved_locally(tmp_path, "vit_tiny_patch16_224", depth=2)
    result = train(photos, tmp_path / "out", "--arch", arch, "--blocks", 1, "--balance")
    assert result.exit_code == 0, result.output
    assert_tells_the_colours(tmp_path / "out")


@pytest.mark.parametrize("size", [None, 128])
def test_preprocessing_is_timm_s_own(size):
    _, preprocessing = backbones.pretrained(
        Recipe.chosen(f"timm/{RESNET}", 2000, size=size, framing="crop"), 3
    )
    config = timm.data.resolve_data_config({"img_size": size}, timm.get_pretrained_cfg(RESNET).to_dict())
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(333, 500, 3), dtype=np.uint8))
    expected = timm.data.create_transform(**config)(picture)
    np.testing.assert_allclose(preprocessing.normalise(preprocessing.pixels(picture)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "first", "sites"),
    [("resnet18", "layer3.1.act2/dropout", 4), ("efficientnet_b0", "blocks.5.0.bn1.act/dropout", 7)],
)
def test_the_last_stage_gets_the_dropout(architecture, first, sites, tmp_path):
    network, _ = backbones.pretrained(Recipe.chosen(saved_locally(tmp_path, architecture), 2000, size=64), 3)
    trained = trained_nodes(network, "last-stage")
    assert next(node.name for node in network.nodes if node.name in trained) == first
    assert len(noise_sources(network)) == sites


def test_an_unknown_backbone_is_explained(photos, tmp_path):
    result = train(photos, tmp_path, "--arch", "timm/resnet17")
    assert (result.exit_code, "list_pretrained" in result.output) == (1, True)
