"""What TF32 and half precision would do to the built-in model's answers, emulated on the CPU.

Both round the operands of convolutions and matrix products, and add in float32. Half precision also rounds
their results, and has a narrow range. All else stays in float32, so this is the kindest case for each.
"""

import click
import numpy as np
from onnx import TensorProto, helper

from ap2serve.backend.ort import ONE_CORE
from ap2serve.backend.sessions import Session
from ap2zoo.data.sources import open_data
from benchmarks.speed.bundles import open_bundle
from benchmarks.speed.report import print_header, print_row


def to_tf32(source, target):
    """Veltkamp's splitting keeps 11 of float32's 24 significant bits."""
    return [
        helper.make_node("Constant", [], [f"{target}/factor"], value_float=2.0**13 + 1),
        helper.make_node("Mul", [source, f"{target}/factor"], [f"{target}/scaled"]),
        helper.make_node("Sub", [f"{target}/scaled", source], [f"{target}/excess"]),
        helper.make_node("Sub", [f"{target}/scaled", f"{target}/excess"], [target]),
    ]


def to_half(source, target):
    return [
        helper.make_node("Cast", [source], [f"{target}/half"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [f"{target}/half"], [target], to=TensorProto.FLOAT),
    ]


def with_rounding(model, rounding):
    nodes = []
    for number, node in enumerate(model.graph.node):
        after = []
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            for index in (0, 1):
                nodes += rounding(node.input[index], f"rounded/{number}/{index}")
                node.input[index] = f"rounded/{number}/{index}"
            if rounding is to_half:
                after = rounding(f"unrounded/{number}", node.output[0])
                node.output[0] = f"unrounded/{number}"
        nodes += [node, *after]
    graph = model.graph
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


@click.command()
@click.option("--images", default=1000)
def main(images):
    bundle = open_bundle("built-in")
    manifest = bundle.manifest
    data = (
        open_data("fashion-mnist").test.take(np.arange(images)).load(manifest.preprocessing, manifest.classes)
    )
    temperature = np.array([manifest.calibration.temperatures["ap2"]], np.float32)

    def answers(model):
        session = Session(model, ONE_CORE, native=False)
        parts = [
            session.run({"input": x, "temperature": temperature}) for x in data.inputs(manifest.preprocessing)
        ]
        found = dict(zip(session.output_names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
        return found["probabilities"], np.sqrt(found["variances"])

    exact, exact_std = answers(bundle.graph("ap2"))
    print_header("format", "largest change in a probability", "in its standard deviation", "labels changed")
    for name, rounding in {"TF32": to_tf32, "half precision": to_half}.items():
        rounded, std = answers(with_rounding(bundle.graph("ap2"), rounding))
        changes = (f"{np.abs(change).max():.1e}" for change in (rounded - exact, std - exact_std))
        print_row(name, *changes, f"{(rounded.argmax(1) != exact.argmax(1)).sum()} of {images}")


if __name__ == "__main__":
    main()
