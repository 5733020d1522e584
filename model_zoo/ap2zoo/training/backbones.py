"""Pretrained backbones from timm and Hugging Face, each with a new classifier and its own preprocessing."""

import logging
from dataclasses import replace

from ap2serve.internal import Preprocessing
from ap2zoo.errors import ModelError
from ap2zoo.frontends.huggingface import transformers_backbone
from ap2zoo.frontends.inputs import check_resize
from ap2zoo.frontends.source import TIMM_PREFIX, Source
from ap2zoo.frontends.timm_models import timm_backbone
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import Network, Node
from ap2zoo.ir.op import OPS, Elementwise
from ap2zoo.training.freezing import trained_nodes
from ap2zoo.training.recipe import Recipe

log = logging.getLogger(__name__)


def pretrained(recipe: Recipe, classes: int) -> tuple[Network, Preprocessing]:
    """With dropout before the classifier, and inside whichever blocks are trained."""
    backbone = timm_backbone if recipe.arch.startswith(TIMM_PREFIX) else transformers_backbone
    source = backbone(recipe.arch, (recipe.size,) * 2 if recipe.size else None, classes, recipe.dropout)
    preprocessing = _preprocessing(source, recipe.size)
    network = source.traced(preprocessing.input_shape).network
    if not anatomy.noise_sources(network):
        raise ModelError(f"{recipe.arch} has no dropout before its classifier. Choose another backbone.")
    if anatomy.has_opaque_stem(network):
        if recipe.tune == "all":
            raise ModelError(
                f"{recipe.arch} has layers with no moment rule, so only its head trains. Use --tune head."
            )
        log.info("Only the head of %s is trained.", recipe.arch)
    elif anatomy.has_attention(network) and recipe.tune == "last-stage":
        log.info("Only the head of %s is trained; --tune all trains its blocks too.", recipe.arch)
    elif recipe.tune != "head":
        network = _with_dropout(network, trained_nodes(network, recipe.tune), recipe.dropout)
    return network, preprocessing


def _preprocessing(source: Source, size: int | None) -> Preprocessing:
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
    return Preprocessing.model_validate(fields)


def _with_dropout(network: Network, trained: set[str], rate: float) -> Network:
    """Between an activation and the convolution that alone reads it, which leaves the shortcuts clean."""
    nodes = []
    for node in network.nodes:
        if node.op == "conv2d" and node.attributes["groups"] == 1 and node.inputs[0] in trained:
            source = network.node(node.inputs[0])
            spatial = source.shape[1:] != (1, 1)
            ends_layer = isinstance(op := OPS[source.op], Elementwise) and op.ends_layer
            if ends_layer and spatial and len(network.readers(source.name)) == 1:
                attributes = {"rate": rate, "mask_shape": list(source.shape)}
                nodes.append(Node(f"{source.name}/dropout", "dropout", node.inputs, source.shape, attributes))
                node = replace(node, inputs=(nodes[-1].name,))
        nodes.append(node)
    return replace(network, nodes=tuple(nodes))
