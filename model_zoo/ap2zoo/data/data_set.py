"""A user's images in their splits, and which of them serves for what."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import DataError
from ap2zoo.data.fingerprints import Fingerprints, fingerprints
from ap2zoo.data.images import Images, Pixels
from ap2zoo.data.items import unseen

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSet:
    """`test` is for reports alone: nothing is ever fitted to it. `main` is empty if there is no training split."""

    main: Images
    classes: Sequence[str]
    validation: Images | None = None
    test: Images | None = None
    main_is_training: bool = False
    strays: Images | None = None  # a store's fair images that are none of the classes

    def for_calibration(self) -> Images:
        if not self.validation and not self.main:
            raise DataError(
                "The data has only a test split, and nothing is fitted to that. Give other images."
            )
        if self.main_is_training and not self.validation:
            raise DataError(
                "The data has a training split and no validation split, and images that a model was trained on "
                "would make it look better than it is. Put images that it never saw in val/, or give --data a "
                "folder or a label file that holds only such images and names no split. Of IDX files, that is "
                "a folder with only the t10k pair."
            )
        return self.validation or self.main

    def for_evaluation(self) -> Images:
        if self.test or self.validation:
            log.info("Using the %s split", "test" if self.test else "validation")
        return self.test or self.for_calibration()

    def load_unseen(
        self,
        images: Images,
        preprocessing: Preprocessing,
        classes: Sequence[str],
        trained_on: Fingerprints | None,
    ) -> Pixels:
        """The fair ones, without relatives of what a bundle was trained on, or else of the training split."""
        loaded, training = images.load(preprocessing, classes), self.main if self.main_is_training else None
        if training and trained_on is None:
            trained_on = fingerprints(replace(training, labels=None).load(preprocessing, ()).values)
        loaded = unseen(loaded, trained_on, (training and training.groups) or ())
        if not len(fair := loaded.fair_rows):
            raise DataError(
                f"None of the {len(loaded)} images that were not trained on is a fair sample of today's traffic. "
                "Label audits, and raise --audit-share to get more of them."
            )
        return loaded if len(fair) == len(loaded) else loaded.take(fair)
