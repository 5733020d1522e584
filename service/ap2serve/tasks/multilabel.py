"""Any number of classes for each image, each from a sigmoid of its own."""

from collections.abc import Iterable

import numpy as np

from ap2serve.errors import OptionError
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns
from ap2serve.methods import Method
from ap2serve.promises.scores import PRESENT_ABOVE, Floats, Scores
from ap2serve.tasks.image_task import ImageTask
from ap2serve.tasks.scores import PER_CLASS, PER_IMAGE, score_columns, tally_scores


def _sigmoid_and_entropy(logits: Floats) -> tuple[Floats, Floats]:
    odds = np.exp(-np.abs(logits))  # of the less likely answer, so that nothing overflows
    probabilities = np.where(logits < 0, odds, 1) / (1 + odds)
    return probabilities, (np.log1p(odds) + np.abs(logits) * odds / (1 + odds)).sum(2)


class Multilabel(ImageTask, name="multilabel"):
    gives = (*PER_IMAGE, "labels", *PER_CLASS)

    def tally(self, samples: Iterable[Floats]) -> Columns:
        return tally_scores(samples, _sigmoid_and_entropy, lambda p: np.hstack([p, 1 - p]))

    def columns(self, scores: Scores, method: Method, options: Options) -> Columns:
        return score_columns(scores, method, options, labels=scores.probabilities > PRESENT_ABOVE)

    def refusal(self, option: str) -> OptionError:
        return OptionError(
            f"{self.manifest.name} is a multi-label model, and {option} needs one true class for each "
            "image. Leave it out, and go by each class's probability and variance.",
            code=f"{option.removesuffix('_per_class')}_unavailable",
        )

    def outcomes(self, probabilities: Floats) -> Floats:
        """In float32, the chance of a class's absence cannot be told from 0 below this floor."""
        return np.concatenate([probabilities, np.maximum(1 - probabilities, 2**-25)], 1)
