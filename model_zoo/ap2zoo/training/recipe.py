"""Everything that decides the result of a training run."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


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
