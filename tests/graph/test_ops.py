"""Constants and names of the nodes that `Ops` appends."""

import numpy as np
import pytest

from pipeline.graph.ops import OPSET, Ops, gs


@pytest.mark.parametrize("default_integer", [np.int64, np.int32])  # the latter is NumPy 1's on Windows
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (3, np.int64),
        ([[0, -1]], np.int64),
        (0.5, np.float32),
        ([1, 0.5], np.float32),
        (np.ones(2), np.float32),
        (True, np.bool_),
        (np.int32(3), np.int32),
        (np.ones(2, np.int8), np.int8),
        (np.ones(2, np.float16), np.float16),
    ],
)
def test_the_type_of_a_constant_does_not_depend_on_the_platform(monkeypatch, default_integer, value, dtype):
    array = np.array

    def platforms_array(values, **options):
        made = array(values, **options)
        return made.astype(default_integer) if type(values) in (int, list) and made.dtype.kind == "i" else made

    monkeypatch.setattr(np, "array", platforms_array)
    values = Ops(gs.Graph(opset=OPSET)).constant(value).values
    assert values.dtype == dtype
    np.testing.assert_array_equal(values, value)


def test_new_names_follow_one_counter_and_avoid_those_of_the_graph():
    x = gs.Variable("Add.0", np.float32)
    graph = gs.Graph(inputs=[x], opset=OPSET)
    ops = Ops(graph)
    total = ops("Add", x, 1.0)
    again = Ops(graph)("Add", total, 1.0)
    assert [(node.name, node.inputs[1].name) for node in graph.nodes] == [
        ("Add.2", "constant.1"),
        ("Add.4", "constant.3"),
    ]
    assert (total.name, again.name) == ("Add.1", "Add.3")
