"""Each lowering against ONNX Runtime, on random attributes."""

from fractions import Fraction

import numpy as np
import pytest
from helpers import CORPUS, graph, needs_corpus, torch_bounds
from hypothesis import assume, given
from hypothesis import strategies as st

import propc
from propc.compiler import net
from propc.compiler.evaluation import Evaluator
from propc.compiler.model import Model
from propc.compiler.onnx_io import read_onnx
from propc.compiler.tolerance import float32_tolerance


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def assert_lowered(nodes, inputs, weights=(), opset=19):
    """Values, gradients and, for a piecewise-linear net, the torch walk."""
    model = Model(graph(nodes, inputs, weights, opset=opset), "m")
    evaluator, points = Evaluator(model.net, np.float64), normal(3, sum(model.input_sizes)).astype(np.float32)
    expected, points = np.array([model.run(point) for point in points]), points.astype(np.float64)
    outputs, values = evaluator.forward(points.T)
    np.testing.assert_allclose(outputs.T, expected, atol=2e-5, rtol=2e-5)
    assert (np.abs(outputs.T - expected) <= float32_tolerance(model.net, values).T).all()
    on_outputs, step = normal(*outputs.shape), 1e-7 * normal(*points.T.shape)
    change = (evaluator.forward(points.T + step)[0] - evaluator.forward(points.T - step)[0]) / 2
    found = (evaluator.gradient(values, on_outputs) * step).sum(axis=0)
    np.testing.assert_allclose(found, (on_outputs * change).sum(axis=0), rtol=1e-4, atol=1e-12)
    if not any(isinstance(node, net.Function | net.Product) for node in model.nodes):
        bounds = torch_bounds(model.proto, points, points, on_outputs.T.copy(), "CROWN")
        np.testing.assert_allclose(bounds, outputs.T @ on_outputs, atol=1e-8)
    return model.net


def assert_lowered_or_refused(nodes, inputs, weights=()):
    """For random attributes, which ONNX Runtime may reject and the importer may refuse by name."""
    try:
        assume(all(Model(graph(nodes, inputs, weights, opset=19), "m").output_sizes))
    except propc.PropcError:
        assume(False)
    try:
        assert_lowered(nodes, inputs, weights)
    except net.NoRule as refusal:
        assert "attribute" in refusal.reason


@st.composite
def windows(draw, most_axes=2):
    rank = draw(st.integers(1, most_axes))

    def sizes(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    attributes = {"kernel_shape": sizes(1, 3), "strides": sizes(1, 3), "dilations": sizes(1, 2)}
    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    attributes |= {"pads": sizes(0, 2, 2 * rank)} if auto_pad == "NOTSET" else {"auto_pad": auto_pad}
    return [draw(st.integers(1, 2)), 4, *sizes(3, 7)], attributes


@given(windows(), st.sampled_from([1, 2, 4]))
def test_convolution(window, group):
    shape, attributes = window
    weights = {"w": normal(8, 4 // group, *attributes["kernel_shape"]), "b": normal(8)}
    assert_lowered_or_refused([("Conv", "x w b", "y", attributes | {"group": group})], {"x": shape}, weights)


@given(windows(), st.sampled_from([1, 2]), st.booleans())
def test_transposed_convolution(window, group, has_extra):
    shape, attributes = window
    attributes |= {"group": group, "output_padding": [(step - 1) * has_extra for step in attributes["strides"]]}
    weights = {"w": normal(4, 3, *attributes["kernel_shape"]), "b": normal(3 * group)}
    assert_lowered_or_refused([("ConvTranspose", "x w b", "y", attributes)], {"x": shape}, weights)


@pytest.mark.parametrize(
    ("operator", "extra"), [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
)
@given(window=windows(most_axes=3), ceil_mode=st.integers(0, 1))
def test_pooling(operator, extra, window, ceil_mode):
    shape, attributes = window
    if "pads" in attributes:
        attributes["pads"] = np.minimum(attributes["pads"], np.tile(attributes["kernel_shape"], 2) - 1).tolist()
    assert_lowered_or_refused([(operator, "x", "y", attributes | extra | {"ceil_mode": ceil_mode})], {"x": shape})


@given(
    st.sampled_from(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"]),
    st.lists(st.integers(-3, 2), max_size=3, unique_by=lambda axis: axis % 3),
    st.integers(0, 1),
    st.booleans(),
)
def test_reductions(operator, axes, keepdims, is_old):
    attributes = {"keepdims": keepdims} | ({"axes": axes} if is_old and axes else {})
    nodes = [(operator, "x" if is_old else "x axes", "r", attributes), ("Add", "r x", "y")][: 1 + keepdims]
    nodes += [] if keepdims else [("Identity", "r", "y")]
    assert_lowered(nodes, {"x": [2, 3, 4]}, {"axes": np.array(axes, np.int64)}, 11 if is_old else 18)


@given(st.sampled_from(["Softmax", "LogSoftmax"]), st.none() | st.integers(-3, 2), st.sampled_from([9, 11, 13]))
def test_softmax_follows_the_opset(operator, axis, opset):
    assume(opset > 9 or axis is None or axis >= 0)
    assert_lowered([(operator, "x", "y", {} if axis is None else {"axis": axis})], {"x": [1, 3, 4]}, opset=opset)


STACKS = st.sampled_from([None, (), (1,), (2,), (3, 1)])


@given(STACKS, STACKS, st.sampled_from(["a", "b", "ab"]))
def test_matrix_products(left, right, computed):
    shapes = {"a": [4] if left is None else [*left, 2, 4], "b": [4] if right is None else [*right, 4, 3]}
    weights = {name: normal(*shape) for name, shape in shapes.items() if name not in computed}
    assert_lowered([("MatMul", "a b", "y")], {name: shapes[name] for name in computed}, weights)


W = {"low": -0.3, "high": 0.7, "zero": 0.0, "two": 2.0, "three": 3.0, "half": 0.5, "minus": -2.0, "row": normal(4)}
W |= {"pads": [0, 0, 1, -1, 0, 0, 0, 2], "scales": [1, 1, 2, 1.5], "places": [[0, 1, 2]], "mask": normal(4) > 0}
W |= {"none": np.zeros(0), "update": normal(1, 4)}
POSITIVE = ("Exp", "x", "p")
UNARY = ["Abs", "Ceil", "Cos", "Floor", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid", "Sign", "Sin", "Tanh"]
GRAPHS = {name: [(name, "x", "y")] for name in [*UNARY, "GlobalAveragePool", "GlobalMaxPool"]}
GRAPHS |= {name: [POSITIVE, (name, "p", "y")] for name in ["Log", "Sqrt", "Reciprocal"]}
GRAPHS |= {f"Pow {name}": [POSITIVE, ("Pow", f"p {name}", "y")] for name in ["three", "half", "minus"]}
GRAPHS |= {f"Clip {ends}": [("Clip", f"x {ends}", "y")] for ends in ["low high", "high low", "zero high", "low", ""]}
GRAPHS |= {
    f"{name} {rest}": [POSITIVE, (name, f"x {rest}", "y")]
    for name in ["Min", "Max", "Mean"]
    for rest in ["row", "p row"]
}
GRAPHS |= {f"Pad {mode}": [("Pad", "x pads low", "y", {"mode": mode})] for mode in ["constant", "edge", "reflect"]}
GRAPHS |= {
    "PRelu": [("PRelu", "x row", "y")],
    "computed slope": [POSITIVE, ("PRelu", "x p", "y")],
    "quotient": [POSITIVE, ("Div", "x p", "y")],
    "square": [("Mul", "x x", "y")],
    "computed ceiling": [("ReduceMean", "x", "m", {"keepdims": 0}), ("Clip", "x low m", "y")],
    "Resize": [("Resize", "x none scales", "y", {"nearest_mode": "ceil"})],
    "Trilu": [("Trilu", "x", "y")],
    "Where": [("Where", "mask x low", "y")],
    "ScatterND": [("ScatterND", "x places update", "y")],
    "an operator that nothing needs": [("Erf", "x", "unused"), ("Relu", "x", "y")],
    "moved inexact constant": [("Sqrt", "two", "r"), ("Where", "mask r row", "c"), ("Mul", "x c", "y")],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_operators(name):
    assert_lowered(GRAPHS[name], {"x": [1, 2, 3, 4]}, W)


@given(
    st.sampled_from(["ArgMax", "ArgMin"]), st.integers(-3, 2), st.integers(0, 1), st.integers(0, 1), st.integers(0, 99)
)
def test_classes_are_picked_compared_and_counted_exactly_even_on_ties(operator, axis, keepdims, last, seed):
    nodes = [
        (operator, "x", "class", {"axis": axis, "keepdims": keepdims, "select_last_index": last}),
        ("OneHot", "class depth pair", "hot", {"axis": 1}),
        ("Cast", "label", "wanted", {"to": 7}),
        ("Equal", "class wanted", "same"),
        ("Cast", "same", "ones", {"to": 7}),
        ("ReduceSum", "ones", "count"),
        ("Cast", "count", "y", {"to": 1}),
    ]
    inputs = {"x": [2, 3, 4], "label": [1]}
    model = Model(graph(nodes, inputs, {"depth": 3, "pair": [-1.0, 4.0]}, outputs=("y", "hot")), "m")
    points = np.random.default_rng(seed).integers(-3, 5, (8, 25)) / 2
    expected = np.array([model.run(point) for point in points])
    np.testing.assert_array_equal(Evaluator(model.net, np.float64).forward(points.T)[0].T, expected)


def test_attributes_of_old_opsets():
    nodes = [("Clip", "x", "c", {"min": -0.5}), ("Pad", "c", "p", {"pads": W["pads"], "value": 2.0})]
    assert_lowered([*nodes, ("Upsample", "p", "y", {"scales": [1.0, 1, 2, 2]})], {"x": [1, 2, 3, 4]}, opset=8)


def test_a_wide_softmax_stays_linear_in_size():
    assert max(node.size for node in assert_lowered([("Softmax", "x", "y")], {"x": [1, 2000]}).nodes) == 2000


def test_layers_take_their_bias_and_moves_merge():
    moves = [("Transpose", "x", "t"), ("Slice", "t one three", "s"), ("Transpose", "s", "u")]
    weights = {"one": [1], "three": [3], "w": normal(2, 5), "b": normal(5)}
    lowered = assert_lowered([*moves, ("MatMul", "u w", "h"), ("Add", "b h", "y")], {"x": [3, 4]}, weights)
    assert [type(node) for node in lowered.nodes] == [net.Input, net.Index, net.Dense]
    assert lowered.nodes[-1].weight == "file:w"


def test_the_torch_walk_names_what_it_cannot_bound():
    with pytest.raises(propc.PropcError, match="no bounds for the function `tanh`"):
        torch_bounds(graph([("Tanh", "x", "y")], {"x": [1]}), np.zeros((1, 1)), np.ones((1, 1)), np.eye(1), "IBP")


def test_a_reciprocal_stands_for_the_real_one():
    assert not assert_lowered([("Div", "x half", "y")], {"x": [1]}, W).inexact
    lowered = assert_lowered([("Div", "x three", "y")], {"x": [1]}, W)
    ((name, error),) = lowered.inexact.items()
    assert abs(Fraction(lowered.weights[name].item()) * 3 - 1) <= error.roundings * 2.0**-53


def test_a_cast_to_float32_rounds():
    lowered = Model(
        graph([("Cast", "x", "h", {"to": 1}), ("Cast", "h", "y", {"to": 11})], {"x": [2]}, dtype=np.float64), "m"
    ).net
    assert lowered.dtype is np.float32
    assert [type(node) for node in lowered.nodes] == [net.Input, net.Scale]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([("Resize", "x none scales", "y", {"mode": "linear"})], "attribute `mode` is linear"),
        ([("ScatterND", "x places update", "y", {"reduction": "add"})], "attribute `reduction` is add"),
        ([("Relu", "x", "r"), ("Cast", "r", "i", {"to": 7}), ("Cast", "i", "y", {"to": 1})], "`to` is int64"),
        ([("Cast", "x", "i", {"to": 6}), ("Cast", "i", "y", {"to": 1})], "may exceed"),
        ([("ArgMax", "x", "i", {"axis": 3}), ("Add", "i i", "q"), ("Cast", "q", "y", {"to": 1})], "with integers"),
        ([("Equal", "x row", "e"), ("Cast", "e", "y", {"to": 1})], "not known to hold whole numbers"),
        ([("Pow", "x high", "y")], "exponent is 0.69"),
        ([("Conv", "x x", "y")], "weight depends on the input"),
        ([("Div", "x zero", "y")], "divides by zero"),
        ([("Div", "two zero", "c"), ("Add", "x c", "y")], "not finite"),
        ([("MaxPool", "x", "m i", {"kernel_shape": [1, 1]}), ("Cast", "i", "y", {"to": 1})], "reads `i`"),
    ],
)
def test_refusals_say_why(nodes, reason):
    with pytest.raises(net.NoRule) as refusal:
        _ = Model(graph(nodes, {"x": [1, 2, 3, 4]}, W), "m").net
    assert reason in refusal.value.reason


@needs_corpus
@pytest.mark.parametrize("family", sorted(path.name for path in CORPUS.glob("instances/*") if path.name != "acc"))
def test_the_smallest_model_of_each_family(family):
    path = min(CORPUS.glob(f"instances/{family}/onnx/**/*.onnx*"), key=lambda path: path.stat().st_size)
    model = Model(read_onnx(path), family)
    if family == "cctsdb_yolo":
        with pytest.raises(net.NoRule):
            _ = model.net
        return
    points = np.random.default_rng(0).random((2, sum(model.input_sizes)), np.float32)
    expected = np.array([model.run(point) for point in points]).T
    found = Evaluator(model.net, np.float32).forward(points.T)[0]
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("runs", [1, 2])
def test_a_large_pruned_layer(transposed, runs):
    weight = normal(600, 500) * (normal(600, 501)[:, 1:] > 2.3)
    inputs = {"x": [runs, weight.shape[transposed]]}
    lowered = assert_lowered([("Gemm", "x w", "y", {"transB": transposed})], inputs, {"w": weight})
    evaluator, point = Evaluator(lowered, np.float64), normal(lowered.nodes[0].size, 1)
    before = evaluator.outputs(point)
    evaluator.weights.update({name: -weight for name, weight in evaluator.weights.items()})
    np.testing.assert_allclose(evaluator.outputs(point), -before)
