"""What one method gives for a batch of images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

UNFAMILIAR_ABOVE = 0.99


@dataclass(frozen=True)
class Scores:
    """Arrays shaped (images, classes) or (images,). Logits are already divided by the temperature."""

    probabilities: Floats
    logit_means: Floats
    entropy: Floats
    variances: Floats | None = None
    logit_variances: Floats | None = None
    mutual_information: Floats | None = None
    novelty: Floats | None = None


def concatenate(parts: list[Scores]) -> Scores:
    if len(parts) == 1:
        return parts[0]
    present = [name for name, values in vars(parts[0]).items() if values is not None]
    return Scores(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in present})


def family(method: str) -> str:
    """`ap1`, `ap2` or `mc`: what a temperature belongs to."""
    return method.partition("-")[0]
