"""Everything that decides the result of a training run."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

TIMM_PREFIX = "timm/"

Tune = Literal["all", "last-stage", "head"]

# Where the defaults for a pretrained backbone differ.
FINE_TUNING = {
    "tune": "last-stage",
    "epochs": 4,
    "batch_size": 32,
    "learning_rate": 0.001,
    "validation_share": 0.2,
}


class Recipe(BaseModel):
    """Stored in checkpoints, so a new field needs a default that keeps the old behaviour."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    arch: str = "convnet"
    size: int | None = Field(None, ge=1)  # of the input's sides; by default from the data
    dropout: float = Field(0.2, gt=0, lt=1)
    dropout_mode: Literal["analytic", "standard"] = "analytic"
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

    @classmethod
    def chosen(cls, arch: str, **choices: Any) -> Self:
        """None stands for the architecture's default."""
        given = {name: choice for name, choice in choices.items() if choice is not None}
        return cls(arch=arch, **(FINE_TUNING | given if arch.startswith(TIMM_PREFIX) else given))

    @property
    def pretrained(self) -> bool:
        return self.arch.startswith(TIMM_PREFIX)
