"""What ap1 and ap2 make of images once AP2 is matched, for the stages of calibration that follow."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.methods import Method
from ap2zoo.calibration.fits import Match
from ap2zoo.calibration.head import head_inputs
from ap2zoo.calibration.novelty import (
    Features,
    distance,
    fit_novelty,
    novelty_features,
    quantiles_of,
    shares_below,
)
from ap2zoo.calibration.stages import ONE_PASS_METHODS, Observed
from ap2zoo.data.damage import Damage
from ap2zoo.data.images import Pixels
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_moments, run_plain
from ap2zoo.lowering.graphs import Graphs, Scope
from ap2zoo.moments.base import Moments

_BATCH = 32


class Observer:
    """Fits `novelty` and its `quantiles` to the fitting images as it is made."""

    def __init__(self, network: Network, preprocessing: Preprocessing, match: Match, fitting: Pixels) -> None:
        self._preprocessing, self._match, self._fitting = preprocessing, match, fitting
        probe = Graphs(network).one_pass("probe", self._read)
        self._session = Session(probe, choose_device("cpu", torch.get_num_threads()))
        self._values, features = self._run(fitting)
        fits = {Method.AP2: fit_novelty(features[Method.AP2])}
        # With noise only before the last layer, both methods see the same features.
        same = torch.allclose(features[Method.AP1].layers, features[Method.AP2].layers, 1e-4, 1e-5)
        fits[Method.AP1] = fits[Method.AP2] if same else fit_novelty(features[Method.AP1])
        self.novelty = {method: novelty for method, (novelty, _) in fits.items()}
        self._distances = {method: distances for method, (_, distances) in fits.items()}
        self.quantiles = {method: quantiles_of(distances) for method, distances in self._distances.items()}

    def fitting(self, samples: Tensor) -> Observed:
        return self._observed(self._fitting, self._values, self._distances, samples)

    def observe(self, data: Pixels) -> Observed:
        values, features = self._run(data)
        return self._observed(data, values, {m: distance(features[m], self.novelty[m]) for m in features})

    def damaged(self, rows: NDArray[np.int64], damage: Damage, level: float) -> Observed:
        chosen = self._fitting.take(rows)
        return self.observe(Pixels(damage(np.asarray(chosen.values), level), chosen.labels))

    def _observed(
        self,
        data: Pixels,
        values: dict[str, Tensor],
        distances: dict[Method, Tensor],
        samples: Tensor | None = None,
    ) -> Observed:
        novelty: dict[str, Tensor] = {
            method: shares_below(distances[method], self.quantiles[method]) for method in distances
        }
        return Observed(torch.from_numpy(np.asarray(data.labels)), values, self._match.head, novelty, samples)

    def _read(self, network: Network, inputs: Tensor, scope: Scope) -> dict[str, Tensor]:
        values = run_moments(network, {INPUT: Moments(inputs)}, self._match.tuning)
        means = {name: moments.mean for name, moments in values.items()}
        plain = run_plain(network, means, only=anatomy.noisy_nodes(network))
        features = {
            f"{method}/{field}": part
            for method, seen in ((Method.AP1, plain), (Method.AP2, means))
            for field, part in novelty_features(network, seen)._asdict().items()
        }
        return {**head_inputs(network, values)._asdict(), "plain": plain[network.output.name], **features}

    def _run(self, data: Pixels) -> tuple[dict[str, Tensor], dict[Method, Features]]:
        inputs, count = data.inputs(self._preprocessing, _BATCH), -(-len(data) // _BATCH)
        progress = tqdm(inputs, "Running the images", count, leave=False, disable=None, delay=2)
        batches = (self._session.run({INPUT: batch}) for batch in progress)
        columns = zip(self._session.output_names, zip(*batches, strict=True), strict=True)
        values = {name: torch.from_numpy(np.concatenate(column)) for name, column in columns}
        features = {
            method: Features(*(values.pop(f"{method}/{field}") for field in Features._fields))
            for method in ONE_PASS_METHODS
        }
        return values, features
