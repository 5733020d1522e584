"""`timm/NAME`: a model with timm's evaluation transform and class names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ap2serve.errors import install_command
from ap2zoo.errors import ModelError, explained
from ap2zoo.frontends.source import (
    ADAPTER_CONFIG,
    TIMM_PREFIX,
    LoadOptions,
    Source,
    has_an_adapter,
    has_no_head,
)
from ap2zoo.frontends.transforms import Resize, levels_of, reproducing
from ap2zoo.frontends.weights import load_weights

_ADVICE = "timm.list_pretrained() lists the names; timm/local-dir:PATH reads a downloaded model."


def timm_classifier(name: str, options: LoadOptions) -> Source:
    """With weights of the user's own, timm's are not fetched, and its class names no longer hold."""
    model = _created(name, options.size, pretrained=options.weights is None, **options.arguments)
    if not model.num_classes:
        raise has_no_head(name, name)
    if options.weights:
        load_weights(model, options.weights)
    classes = None if options.weights else _class_names(model.pretrained_cfg)
    return _source(name, model, options.size, classes).without_background()


def timm_backbone(name: str, size: tuple[int, int] | None, classes: int, dropout: float) -> Source:
    """With dropout and a new classifier."""
    return _source(name, _created(name, size, pretrained=True, num_classes=classes, drop_rate=dropout), size)


def resizes_of(data_config: Mapping[str, Any]) -> list[Resize]:
    _, height, width = data_config["input_size"]
    height, width = (int(side / data_config["crop_pct"]) for side in (height, width))
    return [max(height, width), (height, width)]


def _created(name: str, size: tuple[int, int] | None, **arguments: Any) -> Any:
    with explained("timm does not start", "torchvision must be the release that was built for this torch."):
        try:
            import timm
        except ImportError as error:
            raise ModelError(f"{name} needs the timm extra. Run {install_command('zoo,timm')}.") from error
    own_name = name.removeprefix(TIMM_PREFIX)
    if own_name.startswith("local-dir:") and Path(own_name.partition(":")[2], ADAPTER_CONFIG).is_file():
        raise has_an_adapter(name)
    with explained(f"timm cannot load {own_name!r}", _ADVICE):
        model: Any = timm.create_model(own_name, **arguments)
        config = model.pretrained_cfg
        if size and config.get("fixed_input_size") and size != tuple(config["input_size"][1:]):
            model = timm.create_model(own_name, **arguments | {"img_size": size})
    return model


def _source(name: str, model: Any, size: tuple[int, int] | None, classes: list[str] | None = None) -> Source:
    from timm.data import create_transform, resolve_data_config

    with explained(f"timm's transform for {name} fails"):
        config = resolve_data_config(model=model)
        channels, *own_size = config["input_size"]
        config["input_size"] = (channels, *(size or own_size))
        transform = create_transform(**config)
        levels = levels_of(transform, "L" if channels == 1 else "RGB")
        ours = reproducing(transform, levels, resizes_of(config))
    if ours:
        return Source(name, model, ours.model_dump(), classes, transform=transform)
    described = ", ".join(f"{key}={config[key]!r}" for key in ("crop_mode", "crop_pct", "interpolation"))
    return Source(name, model, levels, classes, described)


def _class_names(config: Mapping[str, Any]) -> list[str] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    names = config.get("label_names")
    if isinstance(names, Mapping):  # JSON's keys are texts, and some indices may have no name
        return [names.get(str(index), str(index)) for index in range(config["num_classes"])]
    if names:
        return list(names)
    subset = infer_imagenet_subset(dict(config))
    return list(ImageNetInfo(subset).label_descriptions()) if subset else None
