"""What all tasks that give classes to images share."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ap2serve.bundle.graphs import AP1, Graph, graph_for
from ap2serve.bundle.image_manifest import Capabilities, Guarantee, ImageManifest
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import OptionError
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns, Info, Signature, Task, tensors_of
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats, Scores
from ap2serve.tasks.replies import output_tensor


class ModelInfo(Info):
    classes: list[str]
    preprocessing: Preprocessing
    capabilities: Capabilities
    lowest_max_error: dict[str, float] = Field({}, description="For each method that offers decisions.")
    lowest_max_miss: dict[str, float] = Field({}, description="For each class, where it is the only promise.")
    guarantee: Guarantee | None = Field(None, description="The kind that its sets and decisions have.")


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
        if manifest.calibration.conformal_scores:
            self.info["guarantee"] = manifest.calibration.guarantee
        if not manifest.capabilities.dropout:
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
        """The embedding is ap1's, and so is the novelty of a method whose graph gives none, if ap1 has any."""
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
