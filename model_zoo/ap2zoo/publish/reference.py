"""What torch computes for each graph of a bundle, and the check that onnxruntime agrees."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2serve.bundle.files import Bundle
from ap2serve.bundle.graphs import CHECK_INPUT_VARIANCE, CHECK_SAMPLES, CHECK_SEED, Graph
from ap2serve.bundle.manifest import ROUNDING, Manifest
from ap2serve.errors import BundleError
from ap2serve.inference.runtime import Runtime, relative_error
from ap2serve.inference.sampling import sample_keys
from ap2serve.inference.task import TASKS
from ap2serve.methods import Method
from ap2zoo.errors import ModelError
from ap2zoo.ir.anatomy import noisy_nodes
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_plain
from ap2zoo.ir.symbols import Recorder
from ap2zoo.lowering.graphs import INPUT_NOISE_SITE, KeyedSampler, Scope
from ap2zoo.publish.draft import Arrays, Draft

_TOLERANCE = 5e-4
_KEPT_TOLERANCE = 2e-3  # the bundle may come from another machine


@torch.no_grad()
def expected_outputs(draft: Draft, manifest: Manifest, inputs: NDArray[Any]) -> Arrays:
    """By `graph/field`."""
    served = TASKS[manifest.task](manifest)
    expected: Arrays = {}
    scope = Scope(draft.network, torch.from_numpy(served.network_input(inputs)), draft.stem)
    for graph in draft.graphs:
        if graph.family == Method.MC:
            tallied = served.tally([_sampled(draft, graph, scope).double().numpy()])
            outputs = {field: values.astype(np.float32) for field, values in tallied.items()}
        else:
            found = draft.outputs(graph, scope)
            outputs = {field: values.numpy() for field, values in found.items()}
        if broken := [field for field, values in outputs.items() if not np.isfinite(values).all()]:
            raise ModelError(
                f"The model gives values that are not finite, in {graph.name}/{broken[0]}. Are its weights whole?"
            )
        expected |= {f"{graph.name}/{field}": values for field, values in outputs.items()}
    return expected


def verify(bundle: Bundle, draft: Draft, inputs: NDArray[Any]) -> Runtime:
    """Refuses a bundle any of whose graphs disagrees with torch on `inputs`. Returns it loaded."""
    expected = expected_outputs(draft, bundle.manifest, inputs)
    try:
        runtime: Runtime = Runtime(bundle, choose_device("cpu", torch.get_num_threads()))
        for graph in draft.graphs:
            for field, found in runtime.outputs_to_check(graph, runtime.load(graph), inputs).items():
                if not (error := relative_error(found, expected[f"{graph.name}/{field}"])) <= _TOLERANCE:
                    raise BundleError(f"{graph.name} gives {field} that are off by {error:.2g}.")
    except BundleError as error:
        raise ModelError(f"Nothing was written, because the export disagrees with torch: {error}") from error
    return runtime


def verify_kept(bundle: Bundle, draft: Draft) -> None:
    """Refuses fits that were read back from `bundle` unless they give what it stored."""
    stored = bundle.checks()
    found = expected_outputs(draft, bundle.manifest, stored[TASKS[bundle.manifest.task].checked_on])
    tolerance = _KEPT_TOLERANCE * ROUNDING[bundle.manifest.precision]
    for name in sorted(found.keys() & stored.keys()):
        if not relative_error(found[name], stored[name]) <= tolerance:
            raise BundleError(
                f"The match in {bundle.path} cannot be kept: read back, it gives another {name}. "
                "Leave --keep-match out."
            )


def _sampled(draft: Draft, graph: Graph, scope: Scope) -> Tensor:
    """The network's outputs as (inputs, samples, outputs)."""
    sampler = ReplayedNoise(sample_keys(scope.inputs.numpy(), CHECK_SEED, range(CHECK_SAMPLES)).ravel())
    known, only = (
        ({INPUT: scope.inputs}, None) if graph.input_noise else (scope.stem(), noisy_nodes(draft.network))
    )
    known = {name: value.repeat_interleave(CHECK_SAMPLES, 0) for name, value in known.items()}
    if graph.input_noise:
        std = (CHECK_INPUT_VARIANCE * draft.input_precision).sqrt()
        known[INPUT] += sampler.normal(known[INPUT], INPUT_NOISE_SITE) * std
    outputs = run_plain(draft.network, known, sampler, only=only)[draft.network.output.name]
    return torch.unflatten(outputs, 0, (-1, CHECK_SAMPLES))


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
