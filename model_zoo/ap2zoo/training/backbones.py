"""Pretrained backbones from timm and Hugging Face, each with a new classifier and its own preprocessing."""

import logging
import math
import statistics
from contextlib import suppress

import numpy as np
import torch

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import Ap2Error
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS, open_image
from ap2zoo.data.images import Images
from ap2zoo.errors import ModelError
from ap2zoo.frontends.huggingface import transformers_backbone
from ap2zoo.frontends.inputs import check_resize
from ap2zoo.frontends.source import TIMM_PREFIX, Source
from ap2zoo.frontends.timm_models import timm_backbone
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import Network
from ap2zoo.ir.op import OPS, Weighted
from ap2zoo.training.dropout_sites import branch_ends, inner_activations, stage_inputs, with_dropout
from ap2zoo.training.freezing import last_blocks, trained_nodes
from ap2zoo.training.recipe import Framing, Recipe, TunedLayers

log = logging.getLogger(__name__)

# Enlarging small photos to a backbone's own size adds work and no detail.
_SMALL_PHOTO_SIDE, _SIDE_FOR_SMALL_PHOTOS = 80, 128
_PHOTOS_MEASURED = 20


def pretrained(recipe: Recipe, classes: int, photos: Images | None = None) -> tuple[Network, Preprocessing]:
    """With dropout before the classifier, and inside whichever blocks are trained."""
    network, preprocessing = _traced(recipe, classes, recipe.size)
    takes_any_size = not anatomy.has_attention(network) and not anatomy.has_opaque_stem(network)
    is_larger = min(preprocessing.input_shape[1:]) > _SIDE_FOR_SMALL_PHOTOS
    if not recipe.size and takes_any_size and is_larger and photos and _are_small(photos):
        log.info("The photos are small, so the network runs at %d pixels.", _SIDE_FOR_SMALL_PHOTOS)
        network, preprocessing = _traced(recipe, classes, _SIDE_FOR_SMALL_PHOTOS)
    if not anatomy.noise_sources(network):
        raise ModelError(f"{recipe.arch} has no dropout before its classifier. Choose another backbone.")
    if anatomy.has_opaque_stem(network):
        if recipe.tune == "all":
            raise ModelError(
                f"{recipe.arch} has layers with no moment rule, so only its head trains. Use --tune head."
            )
        log.info("Only the head of %s is trained.", recipe.arch)
    elif recipe.tune != "head":
        network = _with_dropout(network, recipe)
    return network, preprocessing


def tuned_layers(network: Network, recipe: Recipe, photos: Images) -> TunedLayers | None:
    """None if the classifier is all that trains."""
    trained = trained_nodes(network, recipe.tune, recipe.blocks)
    *layers, _ = (
        node for node in network.nodes if node.name in trained and isinstance(OPS[node.op], Weighted)
    )
    sizes = [float(network.weights[node.weights["weight"]].square().mean().sqrt()) for node in layers]
    if not sizes:
        return None
    return TunedLayers(anatomy.has_attention(network), statistics.median(sizes), _are_small(photos))


def _traced(recipe: Recipe, classes: int, size: int | None) -> tuple[Network, Preprocessing]:
    torch.manual_seed(recipe.seed)  # of the new classifier
    backbone = timm_backbone if recipe.arch.startswith(TIMM_PREFIX) else transformers_backbone
    source = backbone(recipe.arch, (size, size) if size else None, classes, recipe.dropout)
    preprocessing = _preprocessing(source, size, recipe.framing)
    return source.traced(preprocessing.input_shape).network, preprocessing


def _are_small(photos: Images) -> bool:
    sides: list[int] = []
    for source in photos.sources[:: math.ceil(len(photos) / _PHOTOS_MEASURED)]:
        if isinstance(source, np.ndarray):
            sides += source.shape[:2]
        else:
            with suppress(OSError, Ap2Error), source.open("rb") as file:  # loading reports a bad file
                sides += open_image(file, source.name, DEFAULT_MAX_MEGAPIXELS).size
    return max(sides, default=math.inf) <= _SMALL_PHOTO_SIDE


def _with_dropout(network: Network, recipe: Recipe) -> Network:
    part = recipe.tune if recipe.dropout_in == "tuned" else recipe.dropout_in
    trained = trained_nodes(network, part, recipe.blocks)
    maps, ends = (
        inner_activations(network, trained),
        branch_ends(network, last_blocks(network, recipe.blocks)),
    )
    if not recipe.channel_dropout:
        return with_dropout(network, maps + ends, recipe.dropout)
    if not anatomy.has_attention(network):
        maps += stage_inputs(network, trained)
    network = with_dropout(network, maps, recipe.channel_dropout, channels=True)
    return with_dropout(network, ends, recipe.dropout)


def _preprocessing(source: Source, size: int | None, framing: Framing | None) -> Preprocessing:
    if not source.preprocessing:
        raise ModelError(
            f"{source.name} has no preprocessor_config.json. Save its image processor there too."
        )
    check_resize(source, "--size", size is not None)
    fields = dict(source.preprocessing)
    if source.foreign_resize:
        fields |= {
            "input_shape": (fields["input_shape"][0], size, size),
            "resize": size,
            "interpolation": "bicubic",
        }
    if framing:
        fields |= {"resize": None, "pad": framing == "pad"}
    return Preprocessing.model_validate(fields)
