"""Reads a bundle's match to sampling back, for a calibration that keeps it."""

from safetensors.torch import load

from ap2serve.bundle.files import WEIGHTS, Bundle
from ap2serve.bundle.graphs import Graph
from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.errors import OptionError
from ap2zoo.calibration.head import Head
from ap2zoo.calibration.matching import Match
from ap2zoo.ir.network import Network
from ap2zoo.ir.run import Tuning
from ap2zoo.moments.affine import Correction


def read_match(bundle: Bundle[ImageManifest], network: Network, graph: Graph) -> Match:
    tensors = load(bundle.file(WEIGHTS))
    if f"{graph.name}/head/points" not in tensors or not bundle.manifest.calibration.images:
        raise OptionError(
            f"{bundle.path} was never matched to sampling on real images. Leave --keep-match out."
        )
    stored = {
        node.name: Correction(
            *(tensors.get(f"{graph.name}/{node.name}/{role}") for role in Correction._fields)
        )
        for node in network.nodes
    }
    corrections = {name: c for name, c in stored.items() if any(part is not None for part in c)}
    head = Head(*(tensors[f"{graph.name}/head/{role}"] for role in Head._fields))
    return Match(Tuning(corrections, bundle.manifest.factorised.get(graph.name, ())), head)
