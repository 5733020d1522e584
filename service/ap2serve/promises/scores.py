"""What one method gives for a batch of images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

UNFAMILIAR_ABOVE = 0.99
PRESENT_ABOVE = 0.5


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
    embedding: Floats | None = None  # (images, features): the last layer's input, from ap1 alone
