"""What all tasks that give classes to images share."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ap2serve.errors import OptionError
from ap2serve.format.graphs import AP1, Graph, graph_for
from ap2serve.format.manifest import Manifest, Positive, Record, require_distinct
from ap2serve.format.methods import Method
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.inference.conformal import Ascending, Family
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns, Floats, Info, Signature, Task, tensors_of
from ap2serve.tasks.accuracy import AccuracyFit
from ap2serve.tasks.decisions import DecisionRule
from ap2serve.tasks.replies import output_tensor
from ap2serve.tasks.scores import Scores


class Calibration(Record):
    """What was fitted outside the graphs. The keys are the method families `ap1`, `ap2` and `mc`."""

    temperatures: dict[Family, Positive] = Field(default_factory=dict)
    conformal_scores: dict[Family, Ascending] = Field(default_factory=dict)  # one for each image
    conformal_classes: dict[Family, list[NonNegativeInt]] = Field(default_factory=dict)  # of those images
    decisions: dict[Family, DecisionRule] = Field(default_factory=dict)
    # Of familiar images' distances, at evenly spaced levels. In format 1, only ap2 gives a distance.
    novelty_quantiles: Ascending = Field(default_factory=list)
    ap1_novelty_quantiles: Ascending = Field(default_factory=list)
    accuracy_estimate: AccuracyFit | None = None
    unnoticed_damage: list[str] = Field(default_factory=list)  # the kinds for which that was withheld
    images: dict[str, int] = Field(default_factory=dict)  # how many images each stage used

    @field_validator("conformal_scores")
    @classmethod
    def _are_from_0_to_1(cls, fitted: dict[str, list[float]]) -> dict[str, list[float]]:
        if any(scores and not 0 <= scores[0] <= scores[-1] <= 1 for scores in fitted.values()):
            raise ValueError("the scores must lie from 0 to 1")
        return fitted

    @model_validator(mode="after")
    def _promises_keep_their_temperature(self) -> Self:
        if lacking := sorted({*self.conformal_scores, *self.decisions} - self.temperatures.keys()):
            raise ValueError(
                f"the sets or decisions of {lacking[0]} were fitted at a temperature that is missing. "
                "Undo the edit"
            )
        return self

    def quantiles_for(self, method: str) -> list[float]:
        return self.ap1_novelty_quantiles if method == Method.AP1 else self.novelty_quantiles


class Capabilities(Record):
    dropout: bool  # the network has noise of its own, of any kind
    input_noise: bool
    novelty: bool
    embedding: bool = False


class ImageManifest(Manifest):
    task: str = "classification"
    classes: list[str] = Field(min_length=2)
    preprocessing: Preprocessing
    capabilities: Capabilities
    calibration: Calibration = Calibration()

    @field_validator("classes")
    @classmethod
    def _are_distinct(cls, classes: list[str]) -> list[str]:
        require_distinct(classes, "class")
        return classes

    @model_validator(mode="after")
    def _each_score_has_its_class(self) -> Self:
        scores = self.calibration.conformal_scores
        for method, labels in self.calibration.conformal_classes.items():
            if len(labels) != len(scores.get(method, ())) or max(labels, default=0) >= len(self.classes):
                raise ValueError("conformal_classes needs a class's index for each conformal score")
        return self

    @model_validator(mode="after")
    def _estimate_has_every_class(self) -> Self:
        if (fit := self.calibration.accuracy_estimate) and not fit.covers(len(self.classes)):
            raise ValueError(
                "the accuracy estimate needs an entry for every class in each list, and some images"
            )
        return self


class ModelInfo(Info):
    classes: list[str]
    preprocessing: Preprocessing
    capabilities: Capabilities
    lowest_max_error: dict[str, float] = Field({}, description="For each method that offers decisions.")


class ImageTask(Task[ImageManifest, Scores]):
    """Its inputs are uint8 pixels, or a float32 tensor that is already normalised."""

    manifest_type, info_type = ImageManifest, ModelInfo
    usage = "classifies images. Use ap2serve.Predictor."
    reads, checked_on = "image", "pixels"
    takes = Task.takes | {"input_variance", "top_k", "embedding"}

    def __init__(self, manifest: ImageManifest) -> None:
        super().__init__(manifest)
        self.input_shape, self.output_names = manifest.preprocessing.input_shape, manifest.classes
        self.info |= {name: getattr(manifest, name) for name in ("classes", "preprocessing", "capabilities")}
        if not manifest.capabilities.dropout:
            self.info["noise"] = "input"  # format 1 does not say
            self.usual_graphs = [graph_for(Method.AP2, input_noise=True), AP1]

    def outcomes(self, probabilities: Floats) -> Floats:
        """The probabilities of all that an entropy or a divergence sums over."""
        return probabilities

    def signature(self) -> Signature:
        inputs = tensors_of({"image": "BYTES"}) + tensors_of({"input": "FP32"}, *self.input_shape)
        return Signature(inputs, [output_tensor(field, len(self.output_names)) for field in self.gives])

    def made_up_inputs(self, count: int) -> NDArray[Any]:
        pixels = np.random.default_rng(0).integers(256, size=(count, *self.input_shape), dtype=np.uint8)
        return self.network_input(pixels)

    def plain_options(self, method: str) -> Options:
        needs_noise = not self.manifest.capabilities.dropout and method != Method.AP1
        return Options.model_validate({"method": method, "input_variance": 0.01 * needs_noise})

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        if options.embedding and not self.manifest.capabilities.embedding:
            raise OptionError(
                f"Version {self.manifest.version} of {self.manifest.name} gives no embedding. "
                "Run `ap2 calibrate` to add one. A network with no hidden layer has none.",
                code="embedding_unavailable",
            )

    def network_input(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        return self.manifest.preprocessing.normalise(inputs) if inputs.dtype == np.uint8 else inputs

    def graph(self, method: Method, calibration: str, input_variance: float) -> Graph:
        name, offers = self.manifest.name, self.manifest.capabilities
        if input_variance and not offers.input_noise:
            raise OptionError(f"{name} cannot propagate input noise. Leave input_variance at 0.")
        if method != Method.AP1 and not input_variance and not offers.dropout:
            raise OptionError(
                f"{name} has no dropout, so all its variances would be zero. Set input_variance, or use ap1."
            )
        return graph_for(method, input_noise=bool(input_variance), raw=calibration == "none")

    def temperature(self, method: Method, calibration: str) -> float:
        return (
            self.manifest.calibration.temperatures.get(method.family, 1.0) if calibration == "full" else 1.0
        )

    def scores(self, outputs: Columns, method: Method, calibration: str) -> Scores:
        distances, quantiles = outputs.pop("distance", None), self.manifest.calibration.quantiles_for(method)
        if distances is not None and quantiles:
            outputs["novelty"] = np.array([_share_below(one, quantiles) for one in distances.tolist()])
        return Scores(**outputs)

    def complete(
        self, scores: dict[Method, Scores], options: Options, run: Callable[[Method], Scores]
    ) -> dict[Method, Scores]:
        """The embedding is ap1's, and so is the novelty of a method whose graph gives none.

        In format 1 only ap2 gives any novelty.
        """
        run, scores = cache(run), dict(scores)
        lacking = [method for method, found in scores.items() if found.novelty is None]
        if lacking and self.manifest.capabilities.novelty:
            source = Method.AP1 if self.manifest.calibration.ap1_novelty_quantiles else Method.AP2
            novelty = (scores[source] if source in scores and source not in lacking else run(source)).novelty
            scores |= {method: replace(scores[method], novelty=novelty) for method in lacking}
        if options.embedding:
            embedding = (scores.get(Method.AP1) or run(Method.AP1)).embedding
            scores[options.method] = replace(scores[options.method], embedding=embedding)
        return scores


def _share_below(distance: float, quantiles: list[float]) -> float:
    """Interpolates as `np.interp` does, at a third of its fixed cost. A NaN, from an overflow, gives 1."""
    passed = bisect_right(quantiles, distance)
    if passed in (0, len(quantiles)):
        return float(passed > 0)
    low, high = quantiles[passed - 1], quantiles[passed]
    return (passed - 1 + (distance - low) / (high - low)) / (len(quantiles) - 1)
