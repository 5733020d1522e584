"""How an image task reads logits. Training and calibration ask this, and assume no softmax."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ap2zoo.moments.base import Moments


class Likelihood(ABC):
    """The first axis is always the images, and the second the classes. Samples come third."""

    name: ClassVar[str]  # of the function that gives the probabilities

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def predicted(self, logits: Tensor) -> Tensor:
        """The answers, in the form of labels."""

    @abstractmethod
    def log_outcomes(self, logits: Moments, paper: bool = False) -> Tensor:
        """The log-probabilities of all that a divergence sums over, by the closed form that training uses."""

    @abstractmethod
    def loss(self, logits: Moments, labels: Tensor, weights: Tensor | None) -> Tensor:
        """The mean NLL of a batch. The logits have no variance where noise is sampled or off."""

    @abstractmethod
    def balancing(self, labels: NDArray[Any], classes: int) -> NDArray[np.float32]:
        """The `weights` of `loss` under --balance."""

    @abstractmethod
    def judged(self, logits: Moments, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's accuracy and NLL."""

    @abstractmethod
    def sampled_nll(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each image's NLL under the samples' mean probabilities, up to a constant."""

    @abstractmethod
    def divergence(self, truth: Tensor, found: Tensor) -> Tensor:
        """Each image's KL(truth ‖ found), from probabilities."""

    @abstractmethod
    def curvature(self, logits: Tensor) -> Tensor:
        """The Hessian of the NLL in the logits, (classes, classes), summed over the images. It needs no labels."""

    @abstractmethod
    def margins(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """What the probabilities depend on, for each sample of each logit."""
