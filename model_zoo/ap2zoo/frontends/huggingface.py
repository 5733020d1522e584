"""`hf/OWNER/NAME`, or a folder saved by transformers. No code of the model's author is run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ap2serve.text import listed
from ap2zoo.errors import ModelError, explained
from ap2zoo.frontends.insertion import insert_dropout
from ap2zoo.frontends.source import HUB_PREFIX, LoadOptions, Source, has_an_adapter, has_no_head
from ap2zoo.frontends.timm_models import resizes_of
from ap2zoo.frontends.transforms import Resize, levels_of, reproducing
from ap2zoo.frontends.weights import LOSS, load_weights

DEFAULT_BACKBONE = "hf/facebook/dinov2-with-registers-small"  # under Apache 2.0
_PINNED = {DEFAULT_BACKBONE: "0d9846e56b43a21fa46d7f3f5070f0506a5795a9"}
_WITHOUT_DOWNLOAD = (
    "Its first use downloads 88 MB from the Hugging Face Hub. With no network, copy the cache of a machine that has "
    "it (HF_HOME), or train a small network from scratch with --arch convnet."
)
_IMAGENET_CROP = 224 / 256  # LeViT's processor has it built in
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def is_saved_folder(name: str) -> bool:
    return os.path.isfile(Path(name).expanduser() / "config.json")  # noqa: PTH113  (Path raises on long names)


def transformers_classifier(name: str, options: LoadOptions) -> Source:
    """`arguments` go to the config: `revision`, or settings such as a rate of dropout."""
    with _library(name) as transformers:
        config = _config(transformers, name, options.arguments)
        model, untrained, unused = _model(transformers, name, config, options.arguments.get("revision"))
        if options.weights:
            load_weights(model, options.weights)
        elif untrained:
            _check_backbone(name, model, untrained)
            raise has_no_head(name, name if name.startswith(HUB_PREFIX) else HUB_PREFIX + name)
        elif unused:
            raise ModelError(
                f"{name} holds weights that {type(model).__name__} would leave unused: {listed(unused, 5)}. "
                "Load it with the class and config that it was trained with, and pass it to ap2zoo.export."
            )
        source = _with_preprocessing(transformers, Source(name, model), options)
    classes = [config.id2label.get(index, str(index)) for index in range(config.num_labels)]
    # A bundle records the name, and must not give away the user's paths.
    name = Path(_location(name)).resolve().name if is_saved_folder(_location(name)) else name
    return replace(source.without_background(), name=name, classes=classes, problem_type=config.problem_type)


def transformers_backbone(name: str, size: tuple[int, int] | None, classes: int, dropout: float) -> Source:
    """With a new classifier, and no noise but dropout before it."""
    revision = _PINNED.get(name, "main")
    with _library(name, _WITHOUT_DOWNLOAD if name == DEFAULT_BACKBONE else "") as transformers:
        config = _config(transformers, name, {"revision": revision})
        config.num_labels, config.architectures = classes, None
        _remove_dropout(config)
        model, untrained, _ = _model(transformers, name, config, revision)
        _check_backbone(name, model, untrained)
        [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1].reset_parameters()
        source = Source(name, insert_dropout(model, dropout))
        return _with_preprocessing(transformers, source, LoadOptions({"revision": revision}, size=size))


@contextmanager
def _library(name: str, advice: str = "") -> Iterator[Any]:
    """Without its progress bars and reports, which would say that a missing classifier is fine."""
    import transformers  # it takes seconds

    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with explained(f"transformers cannot load {name}", advice):
            yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _location(name: str) -> str:
    """A folder, with or without the prefix, or else a name on the hub."""
    return os.path.expanduser(name if is_saved_folder(name) else name.removeprefix(HUB_PREFIX))  # noqa: PTH111


def _config(transformers: Any, name: str, arguments: Mapping[str, Any]) -> Any:
    if transformers.utils.find_adapter_config_file(_location(name), revision=arguments.get("revision")):
        raise has_an_adapter(name)
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            _location(name), trust_remote_code=False, return_unused_kwargs=True, **arguments
        )
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ModelError(
            f"{name} comes with code of its own, which is never run here. "
            "If you trust it, load the model in Python and pass it to ap2zoo.export."
        ) from error
    if unknown := [key for key in arguments if key in unused and key != "revision"]:
        raise ModelError(f"The config of {name} has no {listed(unknown)}.")
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise ModelError(f"{name} is a {config.model_type} model, which does not classify images.")
    config._attn_implementation = None  # a config could name a kernel to download and run
    return config


def _model(
    transformers: Any, name: str, config: Any, revision: str | None = None
) -> tuple[Any, list[str], list[str]]:
    """Also the keys of the weights that the files lack, which are now random, and of those that it leaves unused."""
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        _location(name),
        config=config,
        revision=revision or "main",
        dtype="float32",
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    untrained = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    computed = {key.rpartition(".")[2] for key, _ in model.named_buffers()}  # which earlier releases saved
    unused = (key for key in report["unexpected_keys"] if key.rpartition(".")[2] not in computed)
    return model, untrained, sorted(key for key in unused if not LOSS.match(key))


def _check_backbone(name: str, model: Any, untrained: list[str]) -> None:
    """Some norms after the pooling exist only in the classifier's variant of a model."""
    weights = model.state_dict()
    inner = (key for key in untrained if key.startswith(f"{model.base_model_prefix}."))
    if lacking := [key for key in inner if weights[key].ndim > 1]:
        raise ModelError(f"The weights of {name} do not fit its config: they lack {listed(lacking, 5)}.")


def _remove_dropout(config: Any) -> None:
    for key, value in vars(config).items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
        elif key in config.sub_configs and value is not None:
            _remove_dropout(value)


def _with_preprocessing(transformers: Any, source: Source, options: LoadOptions) -> Source:
    """A folder that was saved without its image processor brings none."""
    location = _location(source.name)
    saved = any((Path(location) / file).is_file() for file in _PROCESSOR_FILES)
    if is_saved_folder(location) and not saved:
        return source
    # Unlike torchvision's, this backend is always installed, and resizes exactly as serving does.
    processor = transformers.AutoImageProcessor.from_pretrained(
        location, revision=options.arguments.get("revision", "main"), backend="pil", trust_remote_code=False
    )

    def transform(picture: Any) -> Any:
        return processor(picture, return_tensors="pt")["pixel_values"][0].numpy()

    levels = levels_of(transform, "L" if getattr(source.model.config, "num_channels", 3) == 1 else "RGB")
    if ours := reproducing(transform, levels, _resizes(processor)):
        own_size = options.size in (None, ours.input_shape[1:])
        fields = _at_size(ours.model_dump(), options.size or ours.input_shape[1:])
        return replace(source, preprocessing=fields, transform=transform if own_size else None)
    settings = processor.to_dict()
    described = ", ".join(
        f"{key}={settings[key]}" for key in ("size", "crop_size", "resample") if key in settings
    )
    return replace(source, preprocessing=levels, foreign_resize=f"{type(processor).__name__}, {described}")


def _resizes(processor: Any) -> list[Resize]:
    """All that the known processors make of their settings."""
    settings = processor.to_dict()
    if "data_config" in settings:  # a wrapped timm model's
        return resizes_of(settings["data_config"])
    size, resizes = settings.get("size") or {}, list[Resize]([None])
    for share in (1, settings.get("crop_pct") or _IMAGENET_CROP):
        if side := size.get("shortest_edge") or size.get("height"):
            resizes.append(int(side / share))
        if size.get("height"):
            resizes.append((int(size["height"] / share), int(size["width"] / share)))
    return resizes


def _at_size(fields: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """The crop keeps its share of the picture."""
    (channels, height, width), resize = fields["input_shape"], fields["resize"]
    if isinstance(resize, int):
        resize = resize * max(size) // max(height, width)
    elif resize:
        resize = (resize[0] * size[0] // height, resize[1] * size[1] // width)
    return fields | {"input_shape": (channels, *size), "resize": resize}
