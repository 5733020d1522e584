"""What each custom op declares about itself is true. A new op joins these tests by being defined."""

from collections import Counter

import pytest
from onnx import AttributeProto, TensorProto

from ap2serve.backend.cpu_setups import block_size, lower
from ap2serve.backend.fusing import fused_for_cuda
from ap2serve.backend.load_check import made_up_feeds
from ap2serve.bundle.op_definitions import OPS, Layout, functions
from tests.serve.backend.graphs import Network
from tests.serve.backend.plane_ops import plane_functions
from tests.serve.backend.test_blocked import assert_lowering_agrees

pytestmark = pytest.mark.skipif(block_size() == 1, reason="onnxruntime has no blocked layout on this CPU")


def between_convolutions(op_type, group=1):
    net, function = Network(), next(one for one in functions() if one.name == op_type)
    image = net.input("image", ["N", 3, 6, 8])
    inputs = [
        net.input(name, ["N"], TensorProto.INT64) if name == "keys" else net.conv(image, 3, 32, squared=True)
        for name in function.input
    ]
    uses = (attribute for node in function.node for attribute in node.attribute if attribute.ref_attr_name)
    attributes = {use.ref_attr_name: 1 if use.type == AttributeProto.INT else 0.25 for use in uses}
    outputs = net.custom(op_type, *inputs, **attributes)
    outputs = outputs if len(function.output) > 1 else [outputs]
    return net.model(*(net.conv(output, 32, 32, group=group) for output in outputs))


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.layout is not Layout.PLAIN])
def test_an_op_that_says_so_stays_in_the_blocked_layout(cpu, library, name):
    model = between_convolutions(name)
    ops = Counter(node.op_type for node in lower(model, library).graph.node)
    assert (ops[name], ops["ReorderInput"]) == (1, 0), "only an op with a kernel can stay blocked"
    assert_lowering_agrees(model, made_up_feeds(model, 3), cpu)


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.filters])
def test_an_op_that_says_so_takes_over_a_filter(cpu, library, name):
    model = between_convolutions(name, group=32)
    assert f"Filtered{name}" in {node.op_type for node in lower(model, library).graph.node}
    assert_lowering_agrees(model, made_up_feeds(model, 3), cpu)
    fused = {node.op_type for node in fused_for_cuda(model).graph.node}
    assert f"Plane{name}" in fused & {one.name for one in plane_functions()}
