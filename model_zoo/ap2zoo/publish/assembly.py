"""Puts a bundle of any task together in memory, and refuses it if it disagrees with torch."""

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
from ap2serve.inference.runtime import Runtime
from ap2serve.inference.task import TASKS
from ap2serve.methods import Method
from ap2zoo.errors import ModelError
from ap2zoo.ir import anatomy
from ap2zoo.ir.storage import NETWORK, WEIGHT_PREFIX, network_json
from ap2zoo.lowering.graphs import Graphs
from ap2zoo.publish.reference import expected_outputs, verify
from ap2zoo.publish.task import Task

VERIFIED_INPUTS = 3
_RETRIES = 3


def verified(
    task: Task, out: Path, inputs: NDArray[Any] | None = None, attempt: int = 0
) -> tuple[Bundle, Runtime]:
    """A network with steps is tried on other inputs too: a fault shows on all, and rounding on few."""
    bundle = assemble(task, out, attempt)
    if inputs is None:
        inputs = task.made_up_inputs(VERIFIED_INPUTS, attempt)
    try:
        return bundle, verify(bundle, task, inputs)
    except ModelError:
        if attempt == _RETRIES or not anatomy.has_steps(task.network):
            raise
    return verified(task, out, None, attempt + 1)


def assemble(task: Task, out: Path, seed: int = 0) -> Bundle:
    """`out` is the model's folder, which gives the bundle its name. `seed` picks the stored checks' inputs."""
    manifest = task.manifest(
        task=task.name,
        name=out.resolve().name,
        version=1,
        largest_activation=anatomy.largest_activation(task.network),
        largest_sampled_activation=anatomy.largest_sampled_activation(task.network),
        provenance=dict(task.provenance),
    )
    files = _graph_files(task)
    inputs, checks = task.made_up_inputs(task.checked_inputs, seed), io.BytesIO()
    arrays = {TASKS[task.name].checked_on: inputs, **expected_outputs(task, manifest, inputs)}
    np.savez_compressed(checks, allow_pickle=False, **arrays)
    files |= {NETWORK: network_json(task.network), CHECKS: checks.getvalue(), **task.samples}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}
    return Bundle(out, manifest.model_copy(update={"checksums": checksums}), files)


def _graph_files(task: Task) -> dict[str, bytes]:
    """The graphs, and the weights that they share."""
    graphs, models = Graphs(task.network), []
    for graph in task.graphs:
        if graph.family != Method.MC:
            models.append(graphs.one_pass(graph.name, partial(task.outputs, graph)))
        elif graph.input_noise:
            models.append(graphs.mc_noise(task.input_precision))
        else:
            models += [graphs.mc_stem(), graphs.mc()]
    tensors = graphs.stored | {WEIGHT_PREFIX + key: value for key, value in task.network.weights.items()}
    files = {WEIGHTS: save({key: value.detach().contiguous().clone() for key, value in tensors.items()})}
    for model in models:
        onnx.checker.check_model(model, full_check=True)
        files[f"{model.graph.name}.onnx"] = _with_external_weights(model, files[WEIGHTS])
    return files


def _with_external_weights(model: onnx.ModelProto, weights: bytes) -> bytes:
    """Points the graph at the tensors inside the safetensors file: a length, a JSON index, then raw data."""
    data_start = 8 + int.from_bytes(weights[:8], "little")
    index = json.loads(weights[8:data_start])
    for tensor in model.graph.initializer:
        if tensor.name in index:
            start, end = index[tensor.name]["data_offsets"]
            onnx.external_data_helper.set_external_data(tensor, WEIGHTS, data_start + start, end - start)
            tensor.ClearField("raw_data")
    return bytes(model.SerializeToString())
