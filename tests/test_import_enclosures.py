"""Functions of constants: the enclosure holds the real value, and what ONNX Runtime computes in the whole model."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest
from checking import runtime
from helpers import graph

import propc
from propc.compiler.enclosure import Enclosure
from propc.compiler.model import Model


def single(number):
    return mpmath.mpf(float(np.float32(number)))


def each(function):
    return np.vectorize(function, [object])


exp, sqrt, tanh = each(mpmath.exp), each(mpmath.sqrt), each(mpmath.tanh)


def total(w, axis=-1):
    return w.sum(axis, keepdims=True)


def standardised(w, axis=-1, epsilon=1e-5):
    centred = w - w.mean(axis, keepdims=True)
    return centred / sqrt((centred**2).mean(axis, keepdims=True) + single(epsilon))


def elu(w, alpha):
    return np.where(w > 0, w, (exp(w) - 1) * alpha)


def tanh_gelu(w):
    return w / 2 * (1 + tanh((w + w**3 * mpmath.mpf("0.044715")) * mpmath.sqrt(2 / mpmath.pi)))


GAINS = np.array([0.5, -2.0, 3.0, 0.25])
OPERANDS = {"gains": GAINS, "last": [-1], "axis": 1, "degrees": [0.0, 1.0, 2.0, 5.0], "minus": -3.0, "one": 1.0}
# The operator, its operands, its attributes, and its definition in ONNX's documents.
CASES = [
    ("Acos", "w", {}, each(mpmath.acos)),
    ("Asin", "w", {}, each(mpmath.asin)),
    ("Asinh", "w", {}, each(mpmath.asinh)),
    ("Atan", "w", {}, each(mpmath.atan)),
    ("Celu", "w", {"alpha": 0.3}, lambda w: elu(w / single(0.3), 1) * single(0.3)),
    ("Cosh", "w", {}, each(mpmath.cosh)),
    ("CumSum", "w axis", {"exclusive": 0, "reverse": 0}, lambda w: w.cumsum(1)),
    ("CumSum", "w axis", {"exclusive": 1}, lambda w: w.cumsum(1) - w),
    ("CumSum", "w axis", {"exclusive": 1, "reverse": 1}, lambda w: total(w) - w.cumsum(1)),
    ("Elu", "w", {"alpha": 0.7}, lambda w: elu(w, single(0.7))),
    ("Gelu", "w", {}, lambda w: w * each(mpmath.ncdf)(w)),
    ("Gelu", "w", {"approximate": "tanh"}, tanh_gelu),
    ("HardSigmoid", "w", {}, lambda w: np.clip(w * single(0.2) + 0.5, 0, 1)),
    ("LayerNormalization", "w gains", {}, lambda w: standardised(w) * GAINS),
    ("LayerNormalization", "w w w", {"axis": 0, "epsilon": 0.1}, lambda w: standardised(w, (0, 1), 0.1) * w + w),
    ("LeakyRelu", "w", {}, lambda w: np.where(w > 0, w, w * single(0.01))),
    ("LogSoftmax", "w", {"axis": 0}, lambda w: w - each(mpmath.log)(total(exp(w), 0))),
    ("LpNormalization", "w", {}, lambda w: w / sqrt(total(w * w))),
    ("LpNormalization", "w", {"axis": 0, "p": 1}, lambda w: w / total(abs(w), 0)),
    ("Mish", "w", {}, lambda w: w * tanh(each(mpmath.log1p)(exp(w)))),
    ("Pow", "w degrees", {}, lambda w: w ** np.array([0, 1, 2, 5], object)),
    ("Pow", "w minus", {}, lambda w: w**-3),
    ("Pow", "w one", {}, lambda w: w),
    ("PRelu", "w gains", {}, lambda w: np.where(w > 0, w, w * GAINS)),
    ("ReduceProd", "w last", {}, lambda w: w.prod(-1, keepdims=True)),
    ("Selu", "w", {}, lambda w: elu(w, single(1.6732632423543772)) * single(1.0507009873554805)),
    ("Sinh", "w", {}, each(mpmath.sinh)),
    ("Softmax", "w", {}, lambda w: exp(w) / total(exp(w))),
    ("Softsign", "w", {}, lambda w: w / (1 + abs(w))),
    ("Tan", "w", {}, each(mpmath.tan)),
    ("ThresholdedRelu", "w", {"alpha": 0.0}, lambda w: np.where(w > 0, w, 0)),
]


def enclosed(nodes, weights, opset=20):
    """The enclosure of `c`, which must hold ONNX Runtime's results."""
    model = graph([*nodes, ("Add", "x c", "y")], {"x": [1]}, weights, opset=opset)
    network = Model(model, "m").net
    (name,) = network.weights
    found = Enclosure.of(network.weights[name], network.inexact.get(name))
    for optimised in (False, True):
        assert (np.abs(runtime(model, optimised)([0]) - found.value) <= found.radius).all()
    return found


def assert_real(found, real):
    """The value is within as many roundings in float64."""
    assert (abs(real - found.value) <= found.roundings * 2.0**-51 * found.magnitude).all()


@pytest.mark.parametrize(("operator", "operands", "attributes", "definition"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.parametrize(("size", "offset"), [(1, 0.0), (1, 300.0), (1e-3, 0.0), (30, 0.0), (30, 1e4)])
def test_a_function_of_constants_is_enclosed(operator, operands, attributes, definition, size, offset):
    """Adding the offset and taking it away loses digits in float32, and nothing over the reals."""
    random = np.random.default_rng(0)
    size = min(size, 1) if operator in ("Acos", "Asin", "Tan") else size
    offset = min(offset, 300.0 * size)
    stored = np.float32(size * random.uniform(0.1, 0.9, (3, 4)) * random.choice([-1, 1], (3, 4)))
    nodes = [("Add", "stored offset", "far"), ("Sub", "far offset", "w"), (operator, operands, "c", attributes)]
    if operator.endswith("Normalization"):  # A sum of squares has the square of the operand's magnitude.
        offset /= 30
    found = enclosed(nodes, OPERANDS | {"stored": stored, "offset": offset})
    with mpmath.workprec(200):
        assert_real(found, definition(each(mpmath.mpf)(stored.astype(float))))
    if size == 1 and not offset:
        assert found.radius.max() <= 1e-3 * np.abs(found.value).max()


def test_a_softmax_before_opset_13_takes_every_later_axis():
    stored = np.arange(8.0).reshape(2, 2, 2)
    found = enclosed([("Softmax", "w", "c")], {"w": stored}, opset=11)
    np.testing.assert_allclose(found.value.sum((1, 2)), 1, rtol=1e-14)


@pytest.mark.parametrize(
    ("nodes", "weights", "real"),
    [
        ([("Pow", "a b", "c")], {"a": [0.0, 1, 4], "b": 0.5}, [0, 1, 2]),
        ([("Pow", "a b", "c")], {"a": -1.0, "b": [0.0, 1, 2, -3]}, [1, -1, 1, -1]),
        ([("Pow", "a b", "c")], {"a": 0.0, "b": [0.0, 1, 2.5]}, [1, 0, 0]),
        ([("Div", "a b", "d"), ("Relu", "d", "r"), ("Sqrt", "r", "c")], {"a": [-1.0, 12], "b": 3.0}, [0, 2]),
        ([("LpNormalization", "a", "c")], {"a": [[0.0, 0], [0, -3]]}, [[0, 0], [0, -1]]),
        ([("ReduceProd", "a", "c")], {"a": [2.0, -3, 7]}, [-42]),
        ([("Range", "a b d", "c")], {"a": 0.0, "b": 1.0, "d": 0.1}, np.arange(10) * float(np.float32(0.1))),
    ],
)
def test_zeros_and_signs_are_enclosed(nodes, weights, real):
    assert_real(enclosed(nodes, weights), np.array(real))


def quantizing(attributes):
    return [("QuantizeLinear", "w scale zero", "q", attributes), ("DequantizeLinear", "q scale zero", "c", attributes)]


@pytest.mark.parametrize("zero_type", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("shape", "attributes"), [((), {"block_size": 0}), ((4,), {"axis": 0}), ((4, 1), {"axis": 1, "block_size": 64})]
)
def test_a_quantized_weight_is_enclosed_near_ties(zero_type, shape, attributes):
    random = np.random.default_rng(0)
    scale, zero = np.float32(random.uniform(0.01, 0.1, shape)), np.full(shape, 3, zero_type)
    column = np.reshape(scale, (-1, 1))
    stored = np.float32(random.integers(-600, 600, (4, 64)) / 2 * column)
    found = enclosed(quantizing(attributes), {"w": stored, "scale": scale, "zero": zero}, opset=21)
    limits = np.iinfo(zero_type)

    def levels(rounded):
        return (np.clip(rounded + 3, limits.min, limits.max) - 3) * column.astype(float)

    ratio = each(Fraction)(stored.astype(float)) / each(Fraction)(column.astype(float))
    assert_real(found, levels(each(round)(ratio)))
    for other in (np.round(stored * (1 / column)), np.round(stored / column + 3) - 3):
        assert (np.abs(levels(other) - found.value) <= found.radius).all()
    assert (found.radius <= 1.1 * column).all()


@pytest.mark.parametrize(
    ("weight", "claim", "outcome"),
    [(2.4, "y <= 2.001", "certified"), (2.5, "y <= 2.9", "unknown"), (2.5, "y <= 3.3", "certified")],
)
def test_a_proof_allows_for_a_step_only_near_a_tie(load, weight, claim, outcome):
    """With a zero point of 1, a runtime that adds it first rounds 3.5 to 4."""
    weights = {"w": [weight], "scale": 1.0, "zero": np.int8(1)}
    model = graph([*quantizing({}), ("Mul", "x c", "y")], {"x": [1]}, weights)
    spec = load(f"input x in [0, 1]\noutput y\nproperty p {{ require {claim} }}")
    assert propc.certify(spec, model, attack=False, timeout=60).outcome == outcome
