"""What is asked of a model's source, and what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.trace import Traced, trace_with_ending
from ap2zoo.frontends.transforms import Transform

TIMM_PREFIX = "timm/"
HUB_PREFIX = "hf/"
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class LoadOptions:
    arguments: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    size: tuple[int, int] | None = None  # the input's height and width


@dataclass(frozen=True)
class Source:
    """A model, with as much of its preprocessing and class names as it brings."""

    name: str
    model: nn.Module
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # fields of `Preprocessing`
    classes: Sequence[str] | None = None  # may repeat
    foreign_resize: str | None = None  # how the source resizes, if we cannot do the same
    transform: Transform | None = None  # its library's own, which `preprocessing` reproduces
    problem_type: str | None = None  # of a Hugging Face config
    imported: Traced | None = None  # of a model that needs no tracing

    def without_background(self) -> "Source":
        """timm and transformers drop alpha when they read a picture."""
        return replace(self, preprocessing={**self.preprocessing, "background": None})

    def traced(
        self, input_shape: Sequence[int], noise_from: str | None = None, *, quiet: bool = False
    ) -> Traced:
        if self.imported and noise_from is not None:
            raise ModelError(f"{self.name} has no noise of its own to keep. Leave out --noise-from.")
        return self.imported or trace_with_ending(self.model, input_shape, noise_from, quiet=quiet)


def has_an_adapter(name: str) -> ModelError:
    return ModelError(
        f"{name} holds a PEFT adapter, such as LoRA, and without it the model gives other answers. Merge it, with "
        "peft.PeftModel.from_pretrained(base_model, folder).merge_and_unload(), and save the result in a new folder."
    )


def has_no_head(name: str, arch: str) -> ModelError:
    return ModelError(
        f"{name} is a backbone with no classifier, so it has no classes to predict. "
        f"Train one on your images: ap2 train --arch {arch} --data PHOTOS --out BUNDLE"
    )
