"""Everything that decides the result of a training run."""

import math
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from ap2zoo.frontends.source import HUB_PREFIX, TIMM_PREFIX

_PRETRAINED = (TIMM_PREFIX, HUB_PREFIX)

Tune = Literal["all", "last-stage", "head"]
DropoutIn = Literal["tuned", "last-stage"]
Framing = Literal["stretch", "pad", "crop"]
DropoutMode = Literal["analytic", "standard", "none"]
Normalisation = Literal["batch", "analytic", "analytic-init", "none", "frozen"]
Optimiser = Literal["adamw", "sgd"]

# Where the defaults for a pretrained backbone differ.
FINE_TUNING: dict[str, Any] = {
    "tune": "last-stage",
    "framing": "stretch",
    "batch_size": 32,
    "learning_rate": 0.001,
    "validation_share": 0.2,
}
# And where more than its head is trained.
TUNING_LAYERS: dict[str, Any] = {"channel_dropout": 0.1, "blocks": 2, "normalisation": "frozen"}
# Enlarged photos are unlike those that the early layers know. The dropout stays where ap2 is cheap.
_ON_SMALL_PHOTOS: dict[str, Any] = {"tune": "all", "dropout_in": "last-stage"}
_FEWEST_EPOCHS, _MOST_EPOCHS = 4, 20
_IMAGES_TO_SEE, _IMAGES_FOR_TRANSFORMERS = 16_000, 4000
_ANALYTIC_SHARE = 0.2  # of the epochs, after a warm start
# Adam moves a weight by about its rate, and the weights of one backbone are ten times those of another.
_RATE_PER_WEIGHT = 0.006
# Where the defaults for SGD differ. Appendix B.3 has no weight decay.
SGD: dict[str, Any] = {"learning_rate": 0.003, "weight_decay": 0.0}


class TunedLayers(NamedTuple):
    """What the defaults depend on, of the pretrained layers that are trained."""

    transformer: bool
    weight_size: float  # the median of the layers' root mean squares
    small_photos: bool = False


class Recipe(BaseModel):
    """Stored in checkpoints, so a new field needs a default that keeps the old behaviour."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    arch: str = "convnet"
    size: int | None = Field(None, ge=1)  # of the input's sides; by default from the data
    dropout: float = Field(0.2, gt=0, lt=1)
    dropout_mode: DropoutMode = "analytic"
    epochs: int = Field(10, ge=1)
    warm_start_epochs: int = Field(0, ge=0)  # of standard dropout, before `epochs`
    batch_size: int = Field(128, ge=2)
    learning_rate: float = Field(0.005, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    flip: bool = False
    shift: int = Field(0, ge=0)
    validation_share: float = Field(0.1, gt=0, lt=1)
    seed: int = Field(0, ge=0)
    tune: Tune = "all"
    balance: bool = False
    width: float = Field(1.0, gt=0, le=8)
    normalisation: Normalisation | None = None  # None: the architecture's own
    optimiser: Optimiser = "adamw"
    search_epochs: int = Field(0, ge=0)  # of each trial in the search for a learning rate
    antialias: bool = True
    white_level: int | None = None
    channel_dropout: float = Field(0.0, ge=0, lt=1)  # takes the place of `dropout` on feature maps
    blocks: int = Field(0, ge=0)  # the last ones of a transformer, which are trained and get dropout
    dropout_in: DropoutIn = "tuned"  # of a backbone's layers
    framing: Framing | None = None  # None: a backbone's own crop, and otherwise a stretch

    @classmethod
    def chosen(cls, arch: str, images: int, tuned: TunedLayers | None = None, **choices: Any) -> Self:
        """None stands for the default, which depends on the architecture and on the number of images.

        `tuned` changes neither the layers nor their dropout, so its network can be built without it.
        """
        given = {name: choice for name, choice in choices.items() if choice is not None}
        if given.get("optimiser") == "sgd":
            given = SGD | given
        if not arch.startswith(_PRETRAINED):
            return cls(arch=arch, **given)
        if given.get("normalisation") == "batch":
            given["normalisation"] = None  # a backbone's own
        if given.get("framing") == "crop":
            given["framing"] = None
        defaults: dict[str, Any] = {"epochs": _MOST_EPOCHS}  # a head on cached features can afford them
        if given.get("tune") != "head":
            defaults = TUNING_LAYERS | {"epochs": _epochs(_IMAGES_TO_SEE, images, _FEWEST_EPOCHS)}
        if tuned:
            defaults["learning_rate"] = float(f"{_RATE_PER_WEIGHT * tuned.weight_size:.1g}")
            if tuned.small_photos and not tuned.transformer and not given.keys() & _ON_SMALL_PHOTOS.keys():
                defaults |= _ON_SMALL_PHOTOS
            if not given.keys() & {"epochs", "warm_start_epochs"}:
                few = _epochs(_IMAGES_FOR_TRANSFORMERS, images, 2)
                epochs = few if tuned.transformer else defaults["epochs"]
                analytic = math.ceil(epochs * _ANALYTIC_SHARE)
                defaults |= {"epochs": analytic, "warm_start_epochs": epochs - analytic}
        return cls.model_validate({"arch": arch, **FINE_TUNING, **defaults, **given})

    @property
    def pretrained(self) -> bool:
        return self.arch.startswith(_PRETRAINED)

    @property
    def all_epochs(self) -> int:
        return self.warm_start_epochs + self.epochs

    def mode_in(self, epoch: int) -> DropoutMode:
        warming = epoch < self.warm_start_epochs and self.dropout_mode == "analytic"
        return "standard" if warming else self.dropout_mode


def _epochs(to_see: int, images: int, fewest: int) -> int:
    """Few images need more epochs, and can afford them."""
    return min(max(to_see // max(images, 1), fewest), _MOST_EPOCHS)
