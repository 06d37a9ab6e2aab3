"""What the patterns match, and what they must not."""

import numpy as np
import onnx
import pytest

from pipeline.graph import onnxfile, patterns
from pipeline.graph.ops import OPSET, Ops, gs, producer

KERNEL = np.ones((4, 4, 3, 5))


@pytest.fixture
def x():
    return gs.Variable("x", np.float32, [1, 4, 8, 8])


@pytest.fixture
def ops(x):
    return Ops(gs.Graph(inputs=[x], opset=OPSET))


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (lambda ops, x: ops("Conv", x, KERNEL, np.ones(4)), "constant dense plain"),
        (lambda ops, x: ops("Conv", x, KERNEL, auto_pad="NOTSET", group=1), "constant dense plain"),
        (lambda ops, x: ops("Conv", x, KERNEL, auto_pad="SAME_UPPER"), "constant dense"),
        (lambda ops, x: ops("Conv", x, KERNEL[:, :2], group=2), "constant"),
        (lambda ops, x: ops("Conv", x, KERNEL[:, :, 0]), ""),
        (lambda ops, x: ops("Conv", x, KERNEL.astype(np.float16)), ""),
        (lambda ops, x: ops("Conv", x, ops("DequantizeLinear", KERNEL.astype(np.int8), 0.1)), ""),
        (lambda ops, x: ops("Conv", x, KERNEL, ops("Relu", np.ones(4))), ""),
        (lambda ops, x: ops("ConvTranspose", x, KERNEL), ""),
    ],
)
def test_the_kinds_of_convolution(ops, x, make, kinds):
    node = producer(make(ops, x))
    assert patterns.is_constant_convolution(node) == ("constant" in kinds)
    assert patterns.is_dense_convolution(node) == ("dense" in kinds)
    assert patterns.is_plain_convolution(node) == ("plain" in kinds)


def test_geometry_and_weights_fill_in_what_a_convolution_leaves_out(ops, x):
    conv = producer(ops("Conv", x, KERNEL, strides=[2, 1]))
    assert patterns.conv_geometry(conv) == ([3, 5], [2, 1], [0, 0, 0, 0], [1, 1])
    weights = patterns.conv_weights(conv)
    assert weights.bias.tolist() == [0, 0, 0, 0]
    weights.kernel[:] = 7
    assert (conv.inputs[1].values == 1).all()


@pytest.mark.parametrize(
    ("activate", "matches"),
    [
        (lambda ops, y: y, True),
        (lambda ops, y: ops("LeakyRelu", y), True),
        (lambda ops, y: ops("Mul", y, ops("Sigmoid", y)), True),
        (lambda ops, y: ops("Mul", ops("Sigmoid", y), y), True),
        (lambda ops, y: ops("Mul", y, ops("Sigmoid", ops("Conv", y, KERNEL))), False),  # attention
        (lambda ops, y: ops("Add", y, ops("Sigmoid", y)), False),
        (lambda ops, y: ops("Sigmoid", y), False),
        (lambda ops, y: ops("Relu", ops("Relu", y)), False),
    ],
)
def test_a_convolution_is_found_only_behind_its_activation(ops, x, activate, matches):
    linear = ops("Conv", x, KERNEL)
    assert patterns.activated_convolution(activate(ops, linear)) is (producer(linear) if matches else None)


def test_a_constant_is_read_however_an_exporter_wrote_it(ops, x):
    node = ops("Constant", value=ops.constant([1, 2]))
    for tensor in (ops.constant([1, 2]), node, ops.cast(ops("Identity", node), np.int32)):
        assert patterns.constant_value(tensor).tolist() == [1, 2]
    for tensor in (x, ops("Identity", x), ops("Neg", node)):
        assert patterns.constant_value(tensor) is None


def test_convolutions_and_integers_divide_regions(ops, x):
    first = ops("Conv", x, KERNEL)
    second = ops("Conv", ops("Relu", first), KERNEL)
    third = ops("Conv", second, KERNEL)
    residual = ops("Add", first, third)
    shape = ops("Shape", second)
    shape.dtype = np.int64
    reshaped = ops("Reshape", residual, shape)
    region_of = patterns.regions_between_convolutions(ops.graph)
    assert len({region_of(tensor.name) for tensor in (first, third, residual, reshaped)}) == 1
    assert len({region_of(tensor.name) for tensor in (x, first, second)}) == 3


def test_both_walks_see_what_nested_subgraphs_read():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        outer (float[2] x, float[2] other, bool flag) => (float[2] y, int64[1] size) {
            size = Shape(x)
            y = If(flag) <
                then_branch = middle () => (float[2] b) {
                    b = If(flag) <
                        then_branch = innermost () => (float[2] a) { a = Relu(x) },
                        else_branch = beside () => (float[2] c) { c = Neg(other) }
                    >
                },
                else_branch = last () => (float[2] d) { d = Abs(other) }
            >
        }
    """)
    names = [graph.name for graph in onnxfile.nested_graphs(model.graph)]
    assert names == ["outer", "middle", "innermost", "beside", "last"]

    graph = gs.import_onnx(model)
    branching = graph.nodes[1]
    assert [node.op for node in patterns.with_nested_nodes(branching)] == ["Relu", "Neg", "If", "Abs", "If"]
    assert {tensor.name for tensor in patterns.tensors_read(branching)} == {"flag", "x", "other"}
    assert patterns.input_dependent_names(graph.nodes, ["x"]) == {"x", "y"}
