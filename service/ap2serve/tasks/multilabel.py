"""Any number of classes for each image, each from a sigmoid of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ap2serve.errors import OptionError
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns, Floats, TensorMetadata, tensors_of
from ap2serve.tasks.image_task import ImageTask
from ap2serve.tasks.scores import PER_CLASS, PER_IMAGE, RANKING, Scores, ScoreTally, score_columns

PRESENT_ABOVE = 0.5

# Each promises something about an image's one true class. The values are the errors' codes.
_MEANINGLESS = {
    "coverage": "coverage_unavailable",
    "coverage_per_class": "coverage_unavailable",
    "max_error": "max_error_unavailable",
}


class Multilabel(ImageTask, name="multilabel"):
    def output_tensors(self) -> list[TensorMetadata]:
        per_class = {"labels": "BOOL", **PER_CLASS}
        return tensors_of(PER_IMAGE) + tensors_of(per_class, len(self.manifest.classes))

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        for option, code in _MEANINGLESS.items():
            if getattr(options, option):
                raise OptionError(
                    f"{self.manifest.name} is a multi-label model, and {option} needs one true class for each "
                    "image. Leave it out, and go by each class's probability and variance.",
                    code=code,
                )

    def tally(self) -> "SigmoidTally":
        return SigmoidTally()

    def columns(self, scores: Scores, method: str, options: Options) -> Columns:
        return {"labels": scores.probabilities > PRESENT_ABOVE, **score_columns(scores, options.top_k)}

    def estimates(self, columns: Columns) -> Sequence[dict[str, Any]]:
        fields = {field: values.tolist() for field, values in columns.items() if field != RANKING}
        fields["labels"] = [
            [self.manifest.classes[k] for k in ranking[:count]]
            for ranking, count in zip(columns[RANKING], columns["labels"].sum(1), strict=True)
        ]
        return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]

    def outcomes(self, probabilities: Floats) -> Floats:
        """In float32, the chance of a class's absence cannot be told from 0 below this floor."""
        return np.concatenate([probabilities, np.maximum(1 - probabilities, 2**-25)], 1)


class SigmoidTally(ScoreTally):
    def add(self, logits: Floats) -> None:
        odds = np.exp(-np.abs(logits))  # of the less likely answer, so that nothing overflows
        probabilities = np.where(logits < 0, odds, 1) / (1 + odds)
        entropies = (np.log1p(odds) + np.abs(logits) * odds / (1 + odds)).sum(2)
        self.count_samples(logits, probabilities, entropies)

    def outcomes(self, probabilities: Floats) -> Floats:
        return np.concatenate([probabilities, 1 - probabilities], 1)
