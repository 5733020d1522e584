"""A user's images in their splits, and which of them serves for what."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ap2serve.errors import DataError
from ap2zoo.data.images import Images

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSet:
    """`test` is for reports alone: nothing is ever fitted to it. `main` is empty if there is no training split."""

    main: Images
    classes: Sequence[str]
    validation: Images | None = None
    test: Images | None = None
    main_is_training: bool = False

    def for_calibration(self) -> Images:
        if not self.validation and not self.main:
            raise DataError(
                "The data has only a test split, and nothing is fitted to that. Give other images."
            )
        if self.main_is_training and not self.validation:
            log.warning("Using the training split. If the model saw it, it will look surer than it is.")
        return self.validation or self.main

    def for_evaluation(self) -> Images:
        if self.test or self.validation:
            log.info("Using the %s split", "test" if self.test else "validation")
        return self.test or self.for_calibration()
