"""`ap2zoo.export`."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from ap2serve.preprocessing import Preprocessing
from ap2zoo.calibration.parts import divide
from ap2zoo.data.sources import open_data
from ap2zoo.errors import ModelError
from ap2zoo.exporting.publishing import Model, Settings, publish
from ap2zoo.graph.anatomy import noise_sources
from ap2zoo.graph.simplify import simplify
from ap2zoo.tracing.trace import trace


def export(
    model: nn.Module,
    out: str | Path,
    *,
    input_shape: Sequence[int],
    classes: Sequence[str],
    mean: Sequence[float],
    std: Sequence[float],
    calibration_data: str | Path | None = None,
    exact: bool = False,
    effort: float = 1.0,
) -> Path:
    """Writes the model as the next version in the folder `out`, and returns that version's folder."""
    preprocessing = Preprocessing.model_validate({"input_shape": input_shape, "mean": mean, "std": std})
    network = simplify(trace(model, input_shape))
    if not noise_sources(network):
        raise ModelError("The model has no dropout, so all its variances would be zero.")
    parts = None
    if calibration_data is not None:
        parts = divide(open_data(calibration_data).main.load(preprocessing, classes), classes)
    return publish(Model(network, preprocessing, classes), Path(out), parts, Settings(exact, effort))
