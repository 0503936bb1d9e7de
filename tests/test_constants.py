"""Constants that the importer folds: each is enclosed, over the reals and for any order of evaluation."""

from fractions import Fraction

import numpy as np
import pytest
from checking import runtime
from helpers import DATA, exact, graph
from hypothesis import given
from hypothesis import strategies as st

import propc
from propc.compiler.enclosure import Enclosure, sum_of_products
from propc.compiler.model import Model
from propc.compiler.net import NoRule

CASE = DATA / "cases" / "folded-constant"
RANDOM = np.random.default_rng(0)
W = {"half": 0.5, "two": 2.0, "three": 3.0, "seven": 7.0, "odd": 0.7, "tiny": 1e-30, "long": 2**24 + 1, "last": [-1]}
W |= {"a": RANDOM.normal(size=(2, 3)), "b": RANDOM.normal(size=(3, 3)), "row": RANDOM.normal(size=3), "axis": 1}
W |= {"zeros": np.zeros(3), "whole": [1.0, -2.0, 3.0], "bytes": np.array([[1, -7, 90]], np.int8), "nought": np.int8(3)}
W |= {"image": RANDOM.normal(size=(1, 1, 4)), "kernel": RANDOM.normal(size=(1, 1, 2)), "swap": [1, 0]}
W |= {"extremes": [1e-30, 1e30, 1e-30, 1e30]}
THIRD = ("Div", "two three", "d")
PRODUCT = ("MatMul", "a b", "p")
POSITIVE = [PRODUCT, ("Exp", "p", "q")]
UNARY = ["Abs", "Cos", "Erf", "Neg", "Relu", "Sigmoid", "Sin", "Softplus", "Tanh", "LeakyRelu", "Softmax"]
UNARY += ["Elu", "HardSwish", "LpNormalization", "Dropout"]
REDUCTIONS = ["L1", "L2", "Max", "Mean", "Min", "Sum", "SumSquare"]
CONSTANTS = {name: [PRODUCT, (name, "p", "c")] for name in UNARY}
CONSTANTS |= {name: [*POSITIVE, (name, "q", "c")] for name in ["Log", "Reciprocal", "Sqrt"]}
CONSTANTS |= {name: [*POSITIVE, (name, "p q", "c")] for name in ["Add", "Div", "Max", "Min", "Mul", "Sub", "Sum"]}
CONSTANTS |= {f"Reduce{name}": [PRODUCT, (f"Reduce{name}", "p last", "c")] for name in REDUCTIONS}
CONSTANTS |= {f"Pow {name}": [*POSITIVE, ("Pow", f"q {name}", "c")] for name in ["two", "three", "odd", "p"]}
CONSTANTS |= {
    "Clip": [PRODUCT, ("Clip", "p half odd", "c")],
    "Conv": [("Conv", "image kernel", "c")],
    "CumSum": [PRODUCT, ("CumSum", "p axis", "c")],
    "DequantizeLinear": [("DequantizeLinear", "bytes odd nought", "c")],
    "Einsum": [("Einsum", "a b", "c", {"equation": "ij,kj->ik"})],
    "Floor": [PRODUCT, ("Floor", "p", "c")],
    "Gather": [PRODUCT, ("Gather", "p swap", "c")],
    "Gemm": [("Gemm", "a b row", "c", {"transB": 1, "alpha": 0.3, "beta": -2.0})],
    "Range": [("Div", "seven three", "step"), ("Range", "half seven step", "c")],
    "Where": [PRODUCT, ("Greater", "p half", "g"), ("Where", "g p odd", "c")],
}


def net_of(nodes, weights=W):
    return Model(graph([*nodes, ("Mul", "x c", "y")], {"x": [1]}, weights, opset=19), "m").net


@pytest.mark.parametrize(("spec", "model", "largest"), [("family", "m", 210), ("single", "bump", 6)])
def test_a_product_of_constants_that_cancels_is_violated(spec, model, largest):
    spec, model = CASE / f"{spec}.prop", CASE / f"{model}.onnx"
    report = propc.certify(spec, model, timeout=60)
    assert report.outcome == "violated"
    assert 1 < report.counterexample.model_output[0] <= largest + 0.01
    assert not propc.certify(spec, model, attack=False, timeout=60).certified


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_claim_on_a_folded_constant_is_decided_to_within_rounding(load, name):
    model = graph([*CONSTANTS[name], ("Mul", "x c", "y")], {"x": [1]}, W, opset=19)
    values = runtime(model, optimised=False)([1]).ravel()

    def outcome(tolerance):
        claim = f"abs(y - {values.tolist()}) <= {tolerance}" if tolerance else f"y[0] < {values.tolist()[0]}"
        spec = load(f"input x in [1, 1]\noutput y[{len(values)}]\nproperty p {{ require {claim} }}")
        return propc.certify(spec, model, attack=False, timeout=60).outcome

    assert outcome(1e-3 * (1 + np.abs(values).max().item())) == "certified"
    assert outcome(0) != "certified"


@pytest.mark.parametrize(
    "use",
    [
        [("Add", "x c", "y")],
        [("Mul", "x c", "y")],
        [("MatMul", "x c", "y")],
        [("Gemm", "x one c", "y")],
        [("Neg", "c", "n"), ("Transpose", "n", "t"), ("Mul", "x t", "y")],
        [("Max", "x c", "y")],
        [("Add", "c one", "d"), ("Div", "x d", "y")],
        [("Reshape", "c cube", "k"), ("Reshape", "x cube", "i"), ("Conv", "i k", "y")],
        [("Tanh", "c", "t"), ("Mul", "x t", "y")],
        [("Softsign", "c", "t"), ("Mul", "x t", "y")],
        [("Floor", "c", "t"), ("Mul", "x t", "y")],
    ],
)
def test_no_proof_rests_on_one_order_of_a_sum(load, use):
    """The real sum is 0. In float32 it is 0 from left to right, and -3 if the second term takes the third first."""
    weights = {"ones": np.ones((1, 4)), "terms": [[1e8], [-1e8], [-5.0], [5.0]], "one": [[1.0]], "cube": [1, 1, 1]}
    model = graph([("MatMul", "ones terms", "c"), *use], {"x": [1, 1]}, weights)
    (value,) = runtime(model, optimised=False)([[1]]).ravel().tolist()
    spec = load(f"input x in [1, 1]\noutput y\nproperty p {{ require abs(y - {value}) <= 0.4 }}")
    assert propc.certify(spec, model, attack=False, timeout=60).outcome == "unknown"


def test_a_real_proof_is_about_the_real_constant(load):
    """ONNX Runtime loses the 3 to rounding."""
    weights = {"large": 1e8, "three": 3.0}
    model = graph([("Add", "large three", "s"), ("Sub", "s large", "c"), ("Mul", "x c", "y")], {"x": [1]}, weights)
    assert runtime(model, optimised=False)([1]) == 0

    def outcome(claim):
        spec = load(f"arithmetic real\ninput x in [1, 2]\noutput y\nproperty p {{ require {claim} }}")
        return propc.certify(spec, model, attack=False, timeout=60).outcome

    assert outcome("y <= 1") == "unknown"
    assert outcome("y <= 6.01") == "certified"


@pytest.mark.parametrize(
    ("nodes", "is_exact"),
    [
        ([("Add", "half two", "c")], True),
        ([("Mul", "odd two", "c")], True),
        ([("Div", "three two", "c")], True),
        ([("MatMul", "zeros row", "c")], True),
        ([("MatMul", "whole whole", "c")], True),
        ([("Div", "two three", "d"), ("Floor", "d", "c")], True),
        ([("Add", "odd three", "c")], False),
        ([("Mul", "tiny tiny", "c")], False),
        ([("Cast", "long", "c", {"to": 1})], False),
        ([("MatMul", "row row", "c")], False),
    ],
)
def test_a_constant_is_exact_only_if_nothing_rounds(nodes, is_exact):
    assert (not net_of(nodes).inexact) == is_exact


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([("Div", "two three", "d"), ("Mul", "d three", "e"), ("Floor", "e", "c")], "how a constant is rounded"),
        ([("Mod", "odd half", "c", {"fmod": 1})], "no bound on its rounding error"),
        ([("Pow", "whole odd", "c")], "negative constant to a power that may not be whole"),
        ([THIRD, ("Mul", "d three", "e"), ("Pow", "whole e", "c")], "may not be whole"),
        ([("Neg", "half", "e"), ("Pow", "zeros e", "c")], "result is not finite"),
        ([THIRD, ("Sub", "d d", "e"), ("Sqrt", "e", "c")], "within its rounding error of where"),
        ([THIRD, ("Sub", "d d", "e"), ("Pow", "e half", "c")], "within its rounding error of where"),
        ([("ReduceProd", "extremes", "c")], "partial product"),
        ([("Div", "two three", "d"), ("Sub", "d d", "e"), ("Div", "two e", "c")], "not finite"),
        ([("Cast", "odd", "h", {"to": 10}), ("Cast", "h", "c", {"to": 1})], "float16"),
    ],
)
def test_a_constant_without_an_enclosure_has_no_rule(nodes, reason):
    with pytest.raises(NoRule, match=reason):
        net_of(nodes)


def cancelling(terms, *nodes, **weights):
    """`s` is a scalar that is 0 over the reals. In float32 it depends on the order of the terms."""
    weights |= {"ones": np.ones(len(terms)), "terms": terms, "zero": 0.0, "half": 0.5, "one": 1.0, "pair": [1.0, 2.0]}
    return [("MatMul", "ones terms", "s"), *nodes], weights


AS_FLOAT = ("Cast", "k", "c", {"to": 1})
DECISIONS = {
    "limit": [("Add", "s half", "t"), ("Range", "zero t one", "c")],
    "start": [("Sub", "s half", "t"), ("Range", "t one one", "c")],
    "step": [("Add", "s two_thirds", "t"), ("Range", "zero one t", "c")],
    "Equal": [("Equal", "s one", "k"), AS_FLOAT],
    "bool": [("Add", "s one", "t"), ("Cast", "t", "k", {"to": 9}), AS_FLOAT],
    "integer": [("Add", "s half", "t"), ("Cast", "t", "k", {"to": 7}), AS_FLOAT],
    "CastLike": [("Add", "s half", "t"), ("CastLike", "t whole", "k"), AS_FLOAT],
    "ArgMax": [("Mul", "s pair", "t"), ("Add", "t pair", "u"), ("ArgMax", "u", "k"), AS_FLOAT],
    "ArgMin": [("Mul", "s pair", "t"), ("Add", "t pair", "u"), ("ArgMin", "u", "k"), AS_FLOAT],
    "ThresholdedRelu": [("ThresholdedRelu", "s", "c")],
    "scale": [("Add", "s scales", "t"), ("Resize", "pair none t", "c")],
}
DECISION_WEIGHTS = {"two_thirds": 2 / 3, "whole": 1, "scales": [1.7], "none": np.zeros(0)}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_count_index_or_branch_is_taken_only_if_no_rounding_changes_it(name):
    with pytest.raises(NoRule, match="how a constant is rounded"):
        net_of(*cancelling([1e8, -1e8, 3.0, -3.0], *DECISIONS[name], **DECISION_WEIGHTS))
    net_of(*cancelling([0.1, -0.1, 0.3, -0.3], *DECISIONS[name], **DECISION_WEIGHTS))


def test_no_proof_rests_on_one_length_of_a_range(load):
    """The limit is 0.5 over the reals, and 3.5 from left to right, which makes the sum 6."""
    nodes, weights = cancelling([-3.0, 1e8, -1e8, 3.0], ("Add", "s half", "t"), ("Range", "zero t one", "r"))
    model = graph([*nodes, ("ReduceSum", "r", "c"), ("Mul", "x c", "y")], {"x": [1]}, weights)
    spec = load("input x in [0, 1]\noutput y\nproperty p { require y <= 1 }")
    assert propc.certify(spec, model, attack=False, timeout=60).outcome == "unknown"


@pytest.mark.parametrize(("start", "limit", "step"), [(0.0, 0.3, 0.1), (-1e-30, 3.0, 1.0)])
def test_a_range_whose_length_depends_on_the_type_of_its_quotient_has_no_rule(start, limit, step):
    """Each has four elements over the reals, and three in float32."""
    with pytest.raises(NoRule, match="how a constant is rounded"):
        net_of([("Range", "start limit step", "c")], {"start": start, "limit": limit, "step": step})


@pytest.mark.parametrize("nodes", [[("Identity", "far", "t")], [("Mul", "s far", "t")]])
def test_a_cast_that_may_overflow_has_no_rule(nodes):
    """Both ends of the second overflow to the same integer."""
    with pytest.raises(NoRule, match=r"does not fit int32|how a constant is rounded"):
        net_of(*cancelling([1e8, -1e8, 3.0, -3.0], *nodes, ("Cast", "t", "k", {"to": 6}), AS_FLOAT, far=1e12))


@pytest.mark.parametrize("operator", ["ReduceMean", "ReduceMax", "ReduceProd"])
def test_an_empty_constant_is_folded(operator):
    nodes = [(operator, "empty last", "e", {"keepdims": 0}), ("Concat", "e whole", "c", {"axis": 0})]
    assert not net_of(nodes, W | {"empty": np.zeros((0, 3))}).inexact


@pytest.mark.parametrize("operator", ["Softmax", "LeakyRelu", "Elu"])
def test_a_function_of_constants_can_be_a_kernel(load, operator):
    model = graph([(operator, "kernel", "k"), ("Conv", "x k", "y")], {"x": [1, 1, 2]}, W)
    (value,) = runtime(model, optimised=False)([[[1, 1]]]).ravel().tolist()
    for bound, outcome in [(value + 1e-3, "certified"), (value, "unknown")]:
        spec = load(f"input x[2] in [1, 1]\noutput y\nproperty p {{ require y < {bound} }}")
        assert propc.certify(spec, model, attack=False, timeout=60).outcome == outcome


FLOATS = st.floats(-(2.0**30), 2.0**30, width=32) | st.sampled_from([1e8, -1e8, 3.0, 2.0**-100, 2.0**-140])


@given(st.lists(st.tuples(FLOATS, FLOATS, FLOATS), min_size=1, max_size=6), st.randoms())
def test_every_order_and_the_real_result_are_enclosed(rows, random):
    a, b, c = np.array(rows, np.float32).T
    found = sum_of_products(np.dot, Enclosure.of(a) - Enclosure.of(b), Enclosure.of(c) * Enclosure.of(b))
    real = ((exact(a) - exact(b)) * exact(c) * exact(b)).sum()
    terms = list((a - b) * (c * b))
    random.shuffle(terms)
    assert abs(Fraction(float(sum(terms, np.float32(0)))) - real) <= Fraction(float(found.radius))
    assert abs(Fraction(float(found.value)) - real) <= found.roundings * Fraction(float(found.magnitude)) / 2**51
