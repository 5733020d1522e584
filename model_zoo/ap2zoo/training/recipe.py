"""Everything that decides the result of a training run."""

import math
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from ap2zoo.frontends.source import HUB_PREFIX, TIMM_PREFIX

_PRETRAINED = (TIMM_PREFIX, HUB_PREFIX)

Tune = Literal["all", "last-stage", "head"]
Framing = Literal["stretch", "pad", "crop"]
DropoutMode = Literal["analytic", "standard", "none"]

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
    """Stored in checkpoints, so a new field needs a default that keeps the old behaviour.

    A field with a description is an option of `ap2 train`, and that is its help.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    arch: str = "convnet"
    size: int | None = Field(
        None,
        ge=1,
        description="The input's side in pixels.  [default: the backbone's, or 128 for a convolutional one on small "
        "photos; else that of IDX images, or 32]",
    )
    dropout: float = Field(
        0.2, gt=0, lt=1, description="Rate of the dropout of single units, after every block."
    )
    dropout_mode: DropoutMode = Field("analytic", description="Propagate the noise, sample it, or have none.")
    epochs: int = Field(10, ge=1, description="Passes over the data.")
    warm_start_epochs: int = Field(
        0, ge=0, description="Further epochs of cheaper standard dropout, run first."
    )
    batch_size: int = Field(128, ge=2, description="Images in a step.")
    learning_rate: float = Field(0.005, gt=0, description="The peak rate, or where its search starts.")
    weight_decay: float = Field(0.05, ge=0, description="Of convolutions' and linear layers' weights.")
    flip: bool = Field(False, description="Mirror images at random.")
    shift: int = Field(0, ge=0, description="Move images at random by up to this many pixels.")
    validation_share: float = Field(
        0.1, gt=0, lt=1, description="Of the items, to validate and calibrate on."
    )
    seed: int = Field(0, ge=0)
    tune: Tune = Field("all", description="What is trained; the rest is frozen.")
    balance: bool = Field(False, description="Weigh the classes equally, however many images each has.")
    width: float = Field(1.0, gt=0, le=8, description="Multiplies the number of channels and hidden units.")
    normalisation: Literal["batch", "analytic", "analytic-init", "none", "frozen"] | None = Field(
        None,  # the architecture's own
        description="By the batch, or analytic throughout or only at the start. frozen keeps a backbone's statistics.  "
        "[default: none for lenet5, frozen for a backbone, else batch]",
    )
    optimiser: Literal["adamw", "sgd"] = Field(
        "adamw",
        description="With adamw the rate falls linearly to zero; with sgd exponentially to a hundredth.",
    )
    search_epochs: int = Field(
        0, ge=0, description="Search for the learning rate, with trials of so many epochs."
    )
    antialias: bool = True
    white_level: int | None = None
    channel_dropout: float = Field(
        0.0, ge=0, lt=1, description="Drop whole channels of feature maps at this rate, and not single units."
    )
    blocks: int = Field(0, ge=0, description="How many of a transformer's last blocks train and get dropout.")
    dropout_in: Literal["tuned", "last-stage"] = Field(
        "tuned",
        description="Which layers get dropout under --tune all. With last-stage, ap2 is cheap and close to sampling.",
    )
    framing: Framing | None = Field(
        None,  # a backbone's own crop, and otherwise a stretch
        description="How a picture fills the input: stretched, padded, or cropped to its centre.  [default: stretch]",
    )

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
