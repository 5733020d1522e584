"""The graphs that a bundle may hold, and the requests that each of them answers."""

from typing import NamedTuple

# The stored checks are made with these settings, so they are part of the bundle format.
CHECK_SAMPLES, CHECK_SEED, CHECK_INPUT_VARIANCE = 2, 0, 0.01


class Graph(NamedTuple):
    name: str  # its file is NAME.onnx
    family: str  # the methods that run it: ap1, ap2 or mc
    input_noise: bool = False  # it takes an `input_variance`
    raw: bool = False  # AP2 as in the paper, not matched to sampling


STEM = "mc-stem"  # all that comes before the first noise
AP1, AP2, MC = Graph("ap1", "ap1"), Graph("ap2", "ap2"), Graph("mc", "mc")
GRAPHS = (
    AP1,
    AP2,
    Graph("ap2-raw", "ap2", raw=True),
    MC,
    Graph("ap2-noise", "ap2", input_noise=True),
    Graph("ap2-noise-raw", "ap2", input_noise=True, raw=True),
    Graph("mc-noise", "mc", input_noise=True),
)
_BY_USE = {graph[1:]: graph for graph in GRAPHS}


def graph_for(method: str, *, input_noise: bool = False, raw: bool = False) -> Graph:
    """ap1 ignores noise, and only ap2 has a raw form."""
    kind = family(method)
    return _BY_USE[kind, input_noise and kind != "ap1", raw and kind == "ap2"]


def family(method: str) -> str:
    """`ap1`, `ap2` or `mc`."""
    return method.partition("-")[0]
