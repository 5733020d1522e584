"""What calibration produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ap2serve.bundle.image_manifest import Calibration
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats
from ap2zoo.calibration.head import Head
from ap2zoo.calibration.novelty import Novelty
from ap2zoo.ir.run import UNTUNED, Tuning
from ap2zoo.lowering.stem import Stem


@dataclass(frozen=True)
class Match:
    """What makes one AP2 graph agree with sampling. The default is the paper's AP2, with independent logits."""

    tuning: Tuning = UNTUNED
    head: Head | None = None


@dataclass(frozen=True)
class Fits:
    own_noise: Match = field(default_factory=Match)
    input_noise: Match = field(default_factory=Match)
    novelty: Mapping[Method, Novelty] = field(default_factory=dict)  # for ap1 and ap2, which may share one
    calibration: Calibration = field(default_factory=Calibration)
    unseen_novelty: Mapping[Method, Floats] = field(
        default_factory=dict
    )  # of the fitting images, out of fold
    stem: Stem | None = None  # the one that all this was fitted on
