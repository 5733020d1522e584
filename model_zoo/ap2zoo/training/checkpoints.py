"""Checkpoints: one safetensors file a run, replaced atomically, and found again by its recipe, data and backbone."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from ap2serve.bundle.staging import staging, write_durably
from ap2serve.errors import DataError
from ap2zoo.frontends.huggingface import is_saved_folder
from ap2zoo.frontends.source import HUB_PREFIX
from ap2zoo.training.recipe import Recipe

FORMAT_VERSION = 1
_BEST = "best/"


class Best(NamedTuple):
    """The epoch with the lowest loss on the validation images so far."""

    epoch: int
    loss: float
    weights: dict[str, Tensor]


class Checkpoint:
    def __init__(self, folder: Path, recipe: Recipe, data_digest: str, backbone_digest: str) -> None:
        self._recipe, self._data_digest, self._backbone_digest = recipe, data_digest, backbone_digest
        run_id = hashlib.sha256(
            (recipe.model_dump_json() + data_digest + backbone_digest).encode()
        ).hexdigest()[:12]
        earlier = (path for path in sorted(folder.glob("*.safetensors")) if self._is_this_run(path))
        self.path = next(earlier, folder / f"{run_id}.safetensors")

    def save(
        self,
        step: int,
        learning_rate: float,
        weights: dict[str, Tensor],
        optimiser: torch.optim.Optimizer,
        best: Best | None,
    ) -> None:
        tensors = {f"weights/{key}": weight for key, weight in weights.items()}
        for key, weight in weights.items():
            tensors |= {f"{slot}/{key}": value for slot, value in optimiser.state.get(weight, {}).items()}
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "recipe": self._recipe.model_dump_json(),
            "data": self._data_digest,
            "backbone": self._backbone_digest,
            "step": str(step),
            "learning_rate": repr(learning_rate),
        }
        if best:
            tensors |= {_BEST + key: weight for key, weight in best.weights.items()}
            metadata |= {"best_epoch": str(best.epoch), "best_loss": repr(best.loss)}
        content = save({key: t.detach().cpu().contiguous() for key, t in tensors.items()}, metadata)
        try:
            with staging(self.path.parent) as staged:
                write_durably(staged / self.path.name, content).replace(self.path)
        except OSError as error:
            raise DataError(
                f"The checkpoint {self.path} cannot be written: {error.strerror}. "
                "Once it can, the same command resumes from the last one."
            ) from error

    def restore(
        self, weights: dict[str, Tensor], optimiser: torch.optim.Optimizer
    ) -> tuple[int, float, Best | None]:
        """Loads the run's state, if it has any. Returns the steps done, the rate it started with, and its best."""
        if not self.path.exists():
            return 0, self._recipe.learning_rate, None
        if not self._is_this_run(self.path):
            raise DataError(f"{self.path} is damaged or from a newer release. Delete it to start again.")
        metadata, best_weights, best = _metadata(self.path), {}, None
        for name, value in load_file(self.path).items():
            slot, _, key = name.partition("/")
            weight = weights[key]
            if slot == "weights":
                weight.detach().copy_(value)
            elif name.startswith(_BEST):
                best_weights[key] = value.clone()
            else:  # the fused optimiser needs its state laid out like the weight
                same_layout = torch.empty_like(weight).copy_(value) if value.ndim else value.to(weight.device)
                optimiser.state[weight][slot] = same_layout
        if best_weights:  # earlier releases kept none, and no learning rate
            best = Best(int(metadata["best_epoch"]), float(metadata["best_loss"]), best_weights)
        return int(metadata["step"]), float(metadata.get("learning_rate", self._recipe.learning_rate)), best

    def _is_this_run(self, path: Path) -> bool:
        try:
            metadata = _metadata(path)
            # The digest tells the size, whether it was given or a default.
            recipe = Recipe.model_validate_json(metadata["recipe"])
            # Earlier releases did not record the backbone, and one in a folder may have changed since.
            is_local = "local-dir:" in recipe.arch or is_saved_folder(recipe.arch.removeprefix(HUB_PREFIX))
            unrecorded = "" if is_local else self._backbone_digest
            return (
                metadata["format_version"] == str(FORMAT_VERSION)
                and metadata["data"] == self._data_digest
                and metadata.get("backbone", unrecorded) == self._backbone_digest
                and recipe.model_copy(update={"size": self._recipe.size}) == self._recipe
            )
        except (SafetensorError, KeyError, ValidationError):
            return False


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}
