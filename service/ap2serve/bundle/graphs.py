"""The graphs that a bundle may hold, and the requests that each of them answers."""

from typing import NamedTuple

from ap2serve.methods import Method

# The stored checks are made with these settings, so they are part of the bundle format.
CHECK_SAMPLES, CHECK_SEED, CHECK_INPUT_VARIANCE = 2, 0, 0.01


class Graph(NamedTuple):
    name: str  # its file is NAME.onnx
    family: Method  # of the methods that run it
    input_noise: bool = False  # it takes an `input_variance`
    raw: bool = False  # AP2 as in the paper, not matched to sampling


STEM = "mc-stem"  # all that comes before the first noise
AP1, AP2, MC = Graph("ap1", Method.AP1), Graph("ap2", Method.AP2), Graph("mc", Method.MC)
GRAPHS = (
    AP1,
    AP2,
    Graph("ap2-raw", Method.AP2, raw=True),
    MC,
    Graph("ap2-noise", Method.AP2, input_noise=True),
    Graph("ap2-noise-raw", Method.AP2, input_noise=True, raw=True),
    Graph("mc-noise", Method.MC, input_noise=True),
)
_BY_USE = {graph[1:]: graph for graph in GRAPHS}


def graph_for(method: str, *, input_noise: bool = False, raw: bool = False) -> Graph:
    """ap1 ignores noise, and only ap2 has a raw form."""
    family = Method(method).family
    return _BY_USE[family, input_noise and family != Method.AP1, raw and family == Method.AP2]
