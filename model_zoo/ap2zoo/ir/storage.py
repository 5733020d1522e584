"""A network as JSON and named tensors, so that a bundle can be recalibrated without the model's source."""

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load

from ap2serve.bundle.files import WEIGHTS, Bundle
from ap2serve.errors import BundleError
from ap2zoo.ir.network import Network, Node
from ap2zoo.ir.op import OPS

NETWORK = "network.json"
WEIGHT_PREFIX = "network/"


class _Stored(BaseModel):
    input_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    paper: bool = False


def network_json(network: Network) -> bytes:
    stored = _Stored(input_shape=network.input_shape, nodes=network.nodes, paper=network.paper)
    return stored.model_dump_json().encode()


def read_network(bundle: Bundle) -> Network:
    try:
        stored = _Stored.model_validate_json(bundle.file(NETWORK))
        tensors = load(bundle.file(WEIGHTS))
        weights = {
            key: tensors[WEIGHT_PREFIX + key] for node in stored.nodes for key in node.weights.values()
        }
    except (ValidationError, SafetensorError, KeyError) as error:
        raise BundleError(f"The network in {bundle.path} cannot be read: {error}") from error
    if unknown := sorted({node.op for node in stored.nodes} - OPS.keys()):
        raise BundleError(f"{bundle.path} has layers with no rule here: {', '.join(unknown)}.")
    return Network(stored.input_shape, stored.nodes, weights, stored.paper)
