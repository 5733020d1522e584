"""Puts a bundle together in memory."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import save
from torch import Tensor

from ap2serve.format.bundle import CHECKS, WEIGHTS, Bundle
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.tasks.image_task import Capabilities, ImageManifest
from ap2zoo.calibration.fits import Fits, Match
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import Network
from ap2zoo.ir.storage import NETWORK, WEIGHT_PREFIX, network_json
from ap2zoo.lowering.graphs import Graphs
from ap2zoo.publish.reference import expected_outputs

_CHECK_IMAGES = 2


def assemble(
    path: Path,
    network: Network,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    fits: Fits,
    *,
    input_noise: bool = True,
    extra_files: Mapping[str, bytes] | None = None,
    pictures_seed: int = 0,
) -> Bundle:
    """`path` is the model's folder, which gives the bundle its name."""
    capabilities = Capabilities(
        dropout=bool(anatomy.noise_sources(network)),
        input_noise=input_noise,
        novelty=fits.novelty is not None,
    )
    graphs = Graphs(network, preprocessing)
    models = [graphs.ap1()]
    if capabilities.dropout:
        models += [graphs.ap2("ap2", fits.own_noise, fits.novelty), graphs.ap2("ap2-raw", Match())]
        models += [graphs.mc_stem(), graphs.mc()]
    if input_noise:
        models += [graphs.ap2("ap2-noise", fits.input_noise), graphs.ap2("ap2-noise-raw", Match())]
        models += [graphs.mc_noise()]
    pixels = made_up_pictures(preprocessing, _CHECK_IMAGES, pictures_seed)
    expected = expected_outputs(network, preprocessing, fits, capabilities, pixels)
    files = bundle_files(network, models, graphs.stored, {"pixels": pixels, **expected}) | dict(
        extra_files or {}
    )
    manifest = ImageManifest(
        name=path.resolve().name,
        version=1,
        classes=list(classes),
        preprocessing=preprocessing,
        capabilities=capabilities,
        calibration=fits.calibration,
        largest_activation=anatomy.largest_activation(network),
        checksums=checksums(files),
    )
    return Bundle(path, manifest, files)


def bundle_files(
    network: Network,
    models: Sequence[onnx.ModelProto],
    stored: Mapping[str, Tensor],
    checks: Mapping[str, NDArray[Any]],
) -> dict[str, bytes]:
    """What every bundle holds besides its manifest. `stored` are the tensors that the graphs refer to."""
    tensors = {**stored, **{WEIGHT_PREFIX + key: value for key, value in network.weights.items()}}
    weights = save({key: value.detach().contiguous().clone() for key, value in tensors.items()})
    arrays = io.BytesIO()
    np.savez_compressed(arrays, allow_pickle=False, **checks)
    files = {WEIGHTS: weights, NETWORK: network_json(network), CHECKS: arrays.getvalue()}
    for model in models:
        onnx.checker.check_model(model, full_check=True)
        files[f"{model.graph.name}.onnx"] = _with_external_weights(model, weights)
    return files


def checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}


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


def made_up_pictures(preprocessing: Preprocessing, count: int, seed: int = 0) -> NDArray[np.uint8]:
    """Smooth random pictures: a bundle must not carry its owner's images unasked."""
    coarse = np.random.default_rng(seed).integers(256, size=(count, 5, 5, 3), dtype=np.uint8)
    return np.stack([preprocessing.pixels(Image.fromarray(picture)) for picture in coarse])
