"""What one method gives for a batch of images."""

from dataclasses import dataclass

from ap2serve.inference.task import Floats, joined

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
    embedding: Floats | None = None  # (images, features): the last layer's input, from ap1 alone


def concatenate(parts: list[Scores]) -> Scores:
    present = [{name: values for name, values in vars(part).items() if values is not None} for part in parts]
    return Scores(**joined(present))
