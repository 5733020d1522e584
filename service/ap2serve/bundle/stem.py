"""The stem, all that comes before the first noise, and the graphs that repeat it.

On disk each graph is whole, so that it runs alone. A value that has the name of one of the stem's outputs is that
output. For a real backbone the stem is nearly all of the weights and of the time, so at load it is cut out.
"""

import math
from collections.abc import Iterable

from onnx import ModelProto, ValueInfoProto, helper

# Below this, handing values from one session to the next costs more than sharing saves.
MIN_SHARED_WEIGHTS = 500_000


def is_worth_sharing(stem: ModelProto) -> bool:
    return sum(math.prod(tensor.dims) for tensor in stem.graph.initializer) >= MIN_SHARED_WEIGHTS


def starting_from(given: Iterable[ValueInfoProto], model: ModelProto) -> ModelProto:
    """Changes the model in place: it takes these values as inputs, and loses all that it then does not need."""
    graph, known = model.graph, {value.name: value for value in given}
    needed, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - known.keys():
            needed.update(node.input)
            nodes.append(node)
    needed -= {name for node in nodes for name in node.output}
    inputs = [value for name, value in ({v.name: v for v in graph.input} | known).items() if name in needed]
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    graph.CopyFrom(helper.make_graph(nodes[::-1], graph.name, inputs, graph.output, weights))
    return model
