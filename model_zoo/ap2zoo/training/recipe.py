"""Everything that decides the result of a training run."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from ap2zoo.frontends.source import HUB_PREFIX, TIMM_PREFIX

_PRETRAINED = (TIMM_PREFIX, HUB_PREFIX)

Tune = Literal["all", "last-stage", "head"]
DropoutMode = Literal["analytic", "standard", "none"]
Normalisation = Literal["batch", "analytic", "analytic-init", "none"]
Optimiser = Literal["adamw", "sgd"]

# Where the defaults for a pretrained backbone differ.
FINE_TUNING: dict[str, Any] = {
    "tune": "last-stage",
    "batch_size": 32,
    "learning_rate": 0.001,
    "validation_share": 0.2,
}
FINE_TUNING_EPOCHS = 4, 20
_IMAGES_TO_SEE = 8000
# Where the defaults for SGD differ. Appendix B.3 has no weight decay.
SGD: dict[str, Any] = {"learning_rate": 0.003, "weight_decay": 0.0}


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

    @classmethod
    def chosen(cls, arch: str, images: int, **choices: Any) -> Self:
        """None stands for the default, which depends on the architecture and on the number of images."""
        given = {name: choice for name, choice in choices.items() if choice is not None}
        if given.get("optimiser") == "sgd":
            given = SGD | given
        if not arch.startswith(_PRETRAINED):
            return cls(arch=arch, **given)
        # Few images, or a head on cached features, need more epochs and can afford them.
        fewest, most = FINE_TUNING_EPOCHS
        epochs = (
            most if given.get("tune") == "head" else min(max(_IMAGES_TO_SEE // max(images, 1), fewest), most)
        )
        return cls.model_validate({"arch": arch, "epochs": epochs, **FINE_TUNING, **given})

    @property
    def pretrained(self) -> bool:
        return self.arch.startswith(_PRETRAINED)

    @property
    def all_epochs(self) -> int:
        return self.warm_start_epochs + self.epochs

    def mode_in(self, epoch: int) -> DropoutMode:
        warming = epoch < self.warm_start_epochs and self.dropout_mode == "analytic"
        return "standard" if warming else self.dropout_mode
