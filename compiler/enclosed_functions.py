"""Powers, activations and normalisations of constants, composed from the arithmetic in `enclosure.py`.

Each is written in the form with the largest magnitude, so that its error also covers the other forms that runtimes use.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from propc.compiler import enclosure
from propc.compiler.enclosure import FUNCTION_ROUNDINGS, Enclosure, NoEnclosure, apply, where
from propc.speclang.numbers import Array

Axes = int | tuple[int, ...] | None

ZERO = Enclosure.of(0.0)
ONE = Enclosure.of(1.0)
_HALF = Enclosure.of(0.5)
_REORDERING = 4  # The roundings allowed for taking a few factors and terms in another order.


def _nearest(number: float) -> Enclosure:
    """A real number that no float holds."""
    return Enclosure.of(number).rounded(2)


def power(base: Enclosure, exponent: Enclosure) -> Enclosure:
    """But for small whole powers, a runtime may use `exp(exponent * log(abs(base)))`."""
    exponents = np.unique(exponent.value).tolist()
    if not exponent.roundings and exponents in ([1], [2], [3], [4]):
        result = base * Enclosure.of(np.ones(exponent.value.shape))
        for _ in range(int(exponents[0]) - 1):
            result = result * base
        is_exact = exponents == [2] and not result.roundings
        return result if is_exact else result.rounded(FUNCTION_ROUNDINGS)
    is_whole = (exponent.value % 1 == 0) & (exponent.radius == 0)
    if np.any((base.value < 0) & ~is_whole):
        raise NoEnclosure("it raises a negative constant to a power that may not be whole")
    least_exponent, _ = exponent.ends
    gives_zero = (base.magnitude == 0) & (least_exponent > 0)
    gives_one = exponent.magnitude == 0
    logarithm = apply("log", where(gives_zero | gives_one, ONE, apply("abs", base)))
    size = apply("exp", exponent * logarithm)
    is_negative = (base.value < 0) & (exponent.value % 2 == 1)
    return where(gives_zero, ZERO, where(is_negative, -size, size))


def leaky_relu(value: Enclosure, slope: Enclosure) -> Enclosure:
    return apply("relu", value) - apply("relu", -value) * slope


def elu(value: Enclosure, alpha: Enclosure, scale: Enclosure = ONE, input_scale: Enclosure = ONE) -> Enclosure:
    """`scale * value` above zero, and `scale * alpha * (exp(input_scale * value) - 1)` below."""
    below = apply("exp", -apply("relu", -value) * input_scale) - ONE
    return (scale * (apply("relu", value) + alpha * below)).rounded(_REORDERING)


def celu(value: Enclosure, alpha: Enclosure = ONE) -> Enclosure:
    return elu(value, alpha, input_scale=(ONE / alpha).rounded())


def gelu(value: Enclosure, *, approximate: str = "none") -> Enclosure:
    if approximate == "tanh":
        cubic = value + _nearest(0.044715) * power(value, Enclosure.of(3.0))
        gate = apply("tanh", _nearest(math.sqrt(2 / math.pi)) * cubic)
    else:
        gate = apply("erf", value * _nearest(math.sqrt(0.5)))
    return (_HALF * value * (ONE + gate)).rounded(_REORDERING)


def _column(reduce: Callable[..., Array], axes: Axes) -> Callable[[Array], Array]:
    return partial(reduce, axis=axes, keepdims=True)


def _softmax_parts(value: Enclosure, axes: Axes) -> tuple[Enclosure, Enclosure, Enclosure]:
    """The maxima, the exponentials of the differences from them, and the sums of those."""
    largest = enclosure.selection(_column(np.max, axes), _column(np.max, axes), value)
    powers = apply("exp", value - largest)
    return largest, powers, enclosure.sum_of_products(_column(np.sum, axes), powers)


def softmax(value: Enclosure, axes: Axes) -> Enclosure:
    _, powers, total = _softmax_parts(value, axes)
    return powers / total


def log_softmax(value: Enclosure, axes: Axes) -> Enclosure:
    largest, _, total = _softmax_parts(value, axes)
    return value - (largest + apply("log", total))


def layer_norm(
    value: Enclosure, axes: Axes, epsilon: Enclosure, scale: Enclosure | None, bias: Enclosure | None
) -> Enclosure:
    """The variance's magnitude exceeds `mean(x^2) + mean(x)^2`, so it covers the one-pass formulas too."""
    centred = value - enclosure.mean(_column(np.sum, axes), value)
    variance = enclosure.mean(_column(np.sum, axes), centred * centred)
    deviation = apply("sqrt", variance + epsilon).rounded(_REORDERING)
    return (centred / deviation * (scale or ONE) + (bias or ZERO)).rounded(_REORDERING)


# These have no parameters. ONNX and torch give them the same names, but for the capital.
UNARY: dict[str, Callable[[Enclosure], Enclosure]] = {
    **{name: partial(apply, name) for name in enclosure.FUNCTIONS},
    "cosh": lambda value: (apply("exp", value) + apply("exp", -value)) * _HALF,
    "mish": lambda value: value * apply("tanh", apply("softplus", value)),
    "sinh": lambda value: (apply("exp", value) - apply("exp", -value)) * _HALF,
    "softsign": lambda value: (value / (ONE + apply("abs", value))).rounded(_REORDERING),
    "tan": lambda value: apply("sin", value) / apply("cos", value),
}
