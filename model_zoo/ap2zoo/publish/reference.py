"""What torch computes for each graph of a bundle, and the check that onnxruntime agrees."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.errors import BundleError
from ap2serve.format.bundle import Bundle
from ap2serve.format.graphs import CHECK_INPUT_VARIANCE, CHECK_SAMPLES, CHECK_SEED
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.inference.runtime import Runtime, relative_error
from ap2serve.inference.sampling import sample_keys
from ap2serve.tasks.classification import SoftmaxTally
from ap2serve.tasks.image_task import Capabilities
from ap2zoo.calibration.fits import Fits, Match
from ap2zoo.errors import ModelError
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_plain
from ap2zoo.ir.symbols import Recorder
from ap2zoo.lowering.graphs import INPUT_NOISE_SITE, KeyedSampler, ap1_outputs, ap2_outputs, noisy_input
from ap2zoo.moments.base import Moments

_TOLERANCE = 5e-4

# graph -> (method, calibration, input variance) that runs it with no temperature
_REQUESTS = {
    "ap1": ("ap1", "none", 0.0),
    "ap2": ("ap2", "variance", 0.0),
    "ap2-raw": ("ap2", "none", 0.0),
    "ap2-noise": ("ap2", "variance", CHECK_INPUT_VARIANCE),
    "ap2-noise-raw": ("ap2", "none", CHECK_INPUT_VARIANCE),
    "mc": (f"mc-{CHECK_SAMPLES}", "none", 0.0),
    "mc-noise": (f"mc-{CHECK_SAMPLES}", "none", CHECK_INPUT_VARIANCE),
}


@torch.no_grad()
def expected_outputs(
    network: Network,
    preprocessing: Preprocessing,
    fits: Fits,
    offers: Capabilities,
    pixels: NDArray[np.uint8],
) -> dict[str, NDArray[Any]]:
    """By `graph/field`."""
    inputs, one = torch.from_numpy(preprocessing.normalise(pixels)), torch.ones(1)
    noisy = noisy_input(inputs, torch.tensor(CHECK_INPUT_VARIANCE), preprocessing)
    outputs = {"ap1": ap1_outputs(network, inputs, one)}
    if offers.dropout:
        outputs["ap2"] = ap2_outputs(network, Moments(inputs), one, fits.own_noise, fits.novelty)
        outputs["ap2-raw"] = ap2_outputs(network, Moments(inputs), one, Match())
        outputs["mc"] = _sampled(network, Moments(inputs))
    if offers.input_noise:
        outputs["ap2-noise"] = ap2_outputs(network, noisy, one, fits.input_noise)
        outputs["ap2-noise-raw"] = ap2_outputs(network, noisy, one, Match())
        outputs["mc-noise"] = _sampled(network, noisy)
    expected = {
        f"{graph}/{name}": value.numpy() for graph, out in outputs.items() for name, value in out.items()
    }
    if broken := [name for name, value in expected.items() if not np.isfinite(value).all()]:
        raise ModelError(
            f"The model gives values that are not finite, in {broken[0]}. Are its weights whole?"
        )
    if "ap2/distance" in expected:
        quantiles = fits.calibration.novelty_quantiles
        levels = np.linspace(0, 1, len(quantiles))
        expected["ap2/novelty"] = np.interp(expected.pop("ap2/distance"), quantiles, levels)
    return expected


def verify(bundle: Bundle, network: Network, fits: Fits, pixels: NDArray[np.uint8]) -> Runtime:
    """Refuses a bundle any of whose graphs disagrees with torch on `pixels`. Returns it loaded."""
    manifest = bundle.manifest
    expected = expected_outputs(network, manifest.preprocessing, fits, manifest.capabilities, pixels)
    inputs = manifest.preprocessing.normalise(pixels)
    try:
        runtime = Runtime(bundle, choose_device("cpu", torch.get_num_threads()))
        for graph, (method, calibration, noise) in _REQUESTS.items():
            if f"{graph}.onnx" not in bundle.files:
                continue
            scores = runtime.run(
                inputs, method, calibration=calibration, input_variance=noise, seed=CHECK_SEED
            )
            for field, found in vars(scores).items():
                error = 0 if found is None else relative_error(found, expected[f"{graph}/{field}"])
                if not error <= _TOLERANCE:
                    raise BundleError(f"{graph} gives {field} that are off by {error:.2g}.")
    except BundleError as error:
        raise ModelError(f"Nothing was written, because the export disagrees with torch: {error}") from error
    return runtime


def _sampled(network: Network, x: Moments) -> dict[str, Tensor]:
    sampler = ReplayedNoise(sample_keys(x.mean.numpy(), CHECK_SEED, range(CHECK_SAMPLES)).ravel())
    x = x.map(lambda values: values.repeat_interleave(CHECK_SAMPLES, 0))
    inputs = x.mean
    if x.variance is not None:
        inputs = inputs + sampler.normal(inputs, INPUT_NOISE_SITE) * x.variance.sqrt()
    logits = run_plain(network, {INPUT: inputs}, sampler)[network.output.name]
    tally = SoftmaxTally()
    tally.add(logits.double().unflatten(0, (-1, CHECK_SAMPLES)).numpy())
    return {name: torch.tensor(value).float() for name, value in tally.outputs().items()}


class ReplayedNoise:
    """Gives torch the very noise that the exported graphs draw, so that samples can be compared one by one."""

    def __init__(self, keys: NDArray[np.int64]) -> None:
        self._keys = keys

    def dropout(self, x: Tensor, rate: float, mask_shape: Sequence[int], site: int) -> Tensor:
        return x * self._draw(mask_shape, lambda keyed, ones: keyed.dropout(ones, rate, mask_shape, site))

    def normal(self, like: Tensor, site: int, shape: Sequence[int] | None = None) -> Tensor:
        return self._draw(shape or like.shape[1:], lambda keyed, ones: keyed.normal(ones, site))

    def _draw(self, shape: Sequence[int], noise: Callable[[KeyedSampler, Tensor], Tensor]) -> Tensor:
        recorder = Recorder()
        keyed = KeyedSampler(recorder, recorder.input("keys", ["samples"], torch.int64))
        graph = recorder.finish("noise", {"noise": noise(keyed, recorder.input("ones", ["samples", *shape]))})
        feeds: dict[str, NDArray[Any]] = {
            "keys": self._keys,
            "ones": np.ones((len(self._keys), *shape), np.float32),
        }
        return torch.from_numpy(Session(graph, choose_device("cpu", 1), native=False).run(feeds)[0])
