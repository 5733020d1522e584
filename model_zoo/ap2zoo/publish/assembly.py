"""Puts a bundle of any task together in memory, and refuses it if it disagrees with torch."""

import copy
import hashlib
import io
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from safetensors.torch import save

from ap2serve.bundle.files import CHECKS, WEIGHTS, Bundle
from ap2serve.bundle.graphs import MC, STEM
from ap2serve.inference.runtime import Runtime
from ap2serve.inference.task import TASKS
from ap2serve.methods import Method
from ap2zoo.errors import ModelError
from ap2zoo.ir import anatomy
from ap2zoo.ir.storage import NETWORK, WEIGHT_PREFIX, network_json
from ap2zoo.lowering.graphs import Graphs, join
from ap2zoo.publish.draft import Draft
from ap2zoo.publish.reference import expected_outputs, verify

VERIFIED_INPUTS = 3
_RETRIES = 3


def verified(
    draft: Draft, out: Path, inputs: NDArray[Any] | None = None, attempt: int = 0
) -> tuple[Bundle, Runtime]:
    """A network with steps is tried on other inputs too: a fault shows on all, and rounding on few."""
    bundle = assemble(draft, out, attempt)
    if inputs is None:
        inputs = draft.made_up_inputs(VERIFIED_INPUTS, attempt)
    try:
        return bundle, verify(bundle, draft, inputs)
    except ModelError:
        if attempt == _RETRIES or not anatomy.has_steps(draft.network):
            raise
    return verified(draft, out, None, attempt + 1)


def assemble(draft: Draft, out: Path, seed: int = 0) -> Bundle:
    """`out` is the model's folder, which gives the bundle its name. `seed` picks the stored checks' inputs."""
    manifest = draft.manifest(
        name=out.resolve().name,
        version=1,
        precision=draft.stem.precision,
        largest_activation=anatomy.largest_activation(draft.network),
        largest_sampled_activation=anatomy.largest_sampled_activation(draft.network),
        provenance=dict(draft.provenance),
    )
    files = _graph_files(draft)
    inputs, checks = draft.made_up_inputs(draft.checked_inputs, seed), io.BytesIO()
    arrays = {TASKS[manifest.task].checked_on: inputs, **expected_outputs(draft, manifest, inputs)}
    np.savez_compressed(checks, allow_pickle=False, **arrays)
    files |= {NETWORK: network_json(draft.network), CHECKS: checks.getvalue(), **draft.files}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}
    return Bundle(out, manifest.model_copy(update={"checksums": checksums}), files)


def _graph_files(draft: Draft) -> dict[str, bytes]:
    """The graphs, and the weights that they share."""
    graphs, models = Graphs(draft.network, draft.stem), {STEM: copy.deepcopy(draft.stem.graph)}
    for graph in draft.graphs:
        if graph.family != Method.MC:
            models[graph.name] = graphs.one_pass(graph.name, partial(draft.outputs, graph))
        else:
            models[graph.name] = graphs.sampling(draft.input_precision if graph.input_noise else None)
    tensors = graphs.stored | {WEIGHT_PREFIX + key: value for key, value in draft.network.weights.items()}
    weights = save({key: value.detach().contiguous().clone() for key, value in tensors.items()})
    for name, model in models.items():
        onnx.checker.check_model(model, full_check=True)
        _point_to_weights(model, weights)
        if name not in (STEM, MC.name):
            join(models[STEM], model)
    if MC.name not in models:
        del models[STEM]
    return {WEIGHTS: weights} | {f"{name}.onnx": model.SerializeToString() for name, model in models.items()}


def _point_to_weights(model: onnx.ModelProto, weights: bytes) -> None:
    """Points the graph at the tensors inside the safetensors file: a length, a JSON index, then raw data."""
    data_start = 8 + int.from_bytes(weights[:8], "little")
    index = json.loads(weights[8:data_start])
    for tensor in model.graph.initializer:
        if tensor.name in index:
            start, end = index[tensor.name]["data_offsets"]
            onnx.external_data_helper.set_external_data(tensor, WEIGHTS, data_start + start, end - start)
            tensor.ClearField("raw_data")
