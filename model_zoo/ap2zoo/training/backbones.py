"""Pretrained backbones from timm, each with a new classifier and its own preprocessing."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ap2serve.internal import Preprocessing
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.capture import first_line
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import Network, Node
from ap2zoo.ir.op import OPS, Elementwise
from ap2zoo.training.freezing import trained_nodes
from ap2zoo.training.recipe import TIMM_PREFIX, Recipe

log = logging.getLogger(__name__)


def pretrained(recipe: Recipe, classes: int) -> tuple[Network, Preprocessing]:
    """With dropout before the classifier, and inside whichever blocks are trained."""
    model = _create(recipe, classes)
    config: Mapping[str, Any] = model.pretrained_cfg  # type: ignore[assignment]
    preprocessing = _preprocessing(config, recipe.size)
    if config.get("fixed_input_size") and preprocessing.input_shape != tuple(config["input_size"]):
        model = _create(recipe, classes, img_size=recipe.size)
    network = trace(model, preprocessing.input_shape)
    if not anatomy.noise_sources(network):
        raise ModelError(f"{recipe.arch} has no dropout before its classifier. Choose another backbone.")
    if anatomy.has_opaque_stem(network):
        if recipe.tune == "all":
            raise ModelError(
                f"{recipe.arch} has layers with no moment rule, so only its head trains. Use --tune head."
            )
        log.info("Only the head of %s is trained.", recipe.arch)
    elif recipe.tune != "head":
        network = _with_dropout(network, trained_nodes(network, recipe.tune), recipe.dropout)
    return network, preprocessing


def _create(recipe: Recipe, classes: int, **options: Any) -> nn.Module:
    try:
        import timm
    except ImportError as error:
        raise ModelError(
            f"{recipe.arch} needs the timm extra. Run: pip install 'ap2serve[zoo,timm]'"
        ) from error
    name = recipe.arch.removeprefix(TIMM_PREFIX)
    try:
        model: nn.Module = timm.create_model(
            name, pretrained=True, num_classes=classes, drop_rate=recipe.dropout, **options
        )
    except Exception as error:  # timm, the hub's client and the network each raise their own
        raise ModelError(
            f"timm cannot load {name!r}: {first_line(error)}\n"
            "timm.list_pretrained() lists the names; timm/local-dir:PATH reads a downloaded model."
        ) from error
    return model


def _preprocessing(config: Mapping[str, Any], size: int | None) -> Preprocessing:
    """timm's evaluation transform."""
    channels, height, width = config["input_size"]
    height, width = size or height, size or width
    resize = tuple(int(side / min(config.get("crop_pct") or 0.875, 1)) for side in (height, width))
    squashed = config.get("crop_mode") == "squash"
    fields = {"input_shape": (channels, height, width), "resize": resize if squashed else max(resize)}
    return Preprocessing.model_validate(
        fields | {key: config[key] for key in ("mean", "std", "interpolation")}
    )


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
