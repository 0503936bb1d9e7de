"""Arithmetic on constants, with a bound on the error that holds for any order of evaluation.

This is forward error analysis, as in Higham, "Accuracy and Stability of Numerical Algorithms", chapter 3: a result that
takes n roundings is within gamma(n) = n u / (1 - n u) times its *magnitude* of the real one, for the unit roundoff u.
The magnitude is the same computation on absolute values, so a sum that cancels keeps the error of its terms.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from propc.compiler.net import WeightError
from propc.speclang.numbers import Array, Floats, FloatType

FUNCTION_ROUNDINGS = 32  # The allowance for a function that IEEE 754 does not round correctly.
_UNIT_ROUNDOFF = 2.0**-24 + 2.0**-50  # Of float32, together with that of the float64 values here.
_MOST_ROUNDINGS = 1 << 21  # Up to here, gamma(n) is at most n u + 2 (n u)^2.
_SMALLEST_MAGNITUDE = 2.0**-76  # Even the float64 share of a rounding of this covers an underflow in float32.
_LARGEST_WHOLE = 2.0**24
_STEP_ROUNDINGS = 64  # The more there are, the smaller the magnitude that stands for a whole step.
DEPENDS_ON_ROUNDING = "its result depends on how a constant is rounded"


class NoEnclosure(ValueError):
    """Says why a constant's error has no bound."""


@dataclass(frozen=True, slots=True, eq=False)
class Enclosure:
    """A constant. `value`, and what any runtime computes, are within `roundings` of `magnitude` of the real one."""

    value: Floats
    magnitude: Floats  # At least `abs(value)`, in the same shape.
    roundings: int

    @staticmethod
    def of(array: Array | float, error: WeightError | None = None) -> Enclosure:
        value = np.asarray(array, np.float64)
        if error is not None:
            return Enclosure(value, np.abs(value) if error.magnitude is None else error.magnitude, error.roundings)
        is_subnormal = (value != 0) & (np.abs(value) < np.finfo(np.float32).tiny)  # A runtime may read it as zero.
        is_long_integer = np.asarray(array).dtype.kind in "iu" and bool((np.abs(value) > _LARGEST_WHOLE).any())
        return _enclosure(value, np.abs(value), int(is_subnormal.any() or is_long_integer))

    @property
    def radius(self) -> Floats:
        """How far from `value` the real result and a runtime's may be."""
        nu = self.roundings * _UNIT_ROUNDOFF
        return (nu + 2 * nu**2) * self.magnitude

    @property
    def ends(self) -> tuple[Floats, Floats]:
        """The least and the most that the real result and a runtime's may be."""
        radius = self.radius
        lower = np.where(radius > 0, np.nextafter(self.value - radius, -np.inf), self.value)
        upper = np.where(radius > 0, np.nextafter(self.value + radius, np.inf), self.value)
        return lower, upper

    @property
    def error(self) -> WeightError | None:
        """As a `Net` keeps it. Where nothing has cancelled, a few more roundings stand in for the magnitude."""
        if not self.roundings:
            return None
        size = np.abs(self.value)
        if not (self.magnitude <= 2 * size).all():
            return WeightError(self.roundings, self.magnitude)
        ratio = np.divide(self.magnitude, size, out=np.ones(size.shape), where=size > 0).max(initial=1)
        return WeightError(math.ceil(self.roundings * ratio))

    def moved(self, move: Callable[[Array], Array]) -> Enclosure:
        """After a rearrangement of its elements."""
        return Enclosure(np.asarray(move(self.value)), np.asarray(move(self.magnitude)), self.roundings)

    def rounded(self, times: int = 1) -> Enclosure:
        """The same, allowing for more roundings."""
        return _enclosure(self.value, self.magnitude, self.roundings + times)

    def require_finite(self, dtype: FloatType) -> None:
        """No partial result may overflow in `dtype`, whatever the order."""
        if not np.isfinite(self.value).all():
            raise NoEnclosure("its constant result is not finite")
        if not np.isfinite(self.magnitude).all():
            raise NoEnclosure("an operand is within its rounding error of where the result is not finite")
        if not (self.magnitude + self.radius <= float(np.finfo(dtype).max)).all():
            raise NoEnclosure("its constant result may overflow")

    def __neg__(self) -> Enclosure:
        return Enclosure(-self.value, self.magnitude, self.roundings)

    def __add__(self, other: Enclosure) -> Enclosure:
        total = self.value + other.value
        if self.roundings or other.roundings:
            return _enclosure(total, self.magnitude + other.magnitude, max(self.roundings, other.roundings) + 1)
        is_exact = _are_float32(total) and _all(total - self.value == other.value, total - other.value == self.value)
        return _enclosure(total, np.abs(total), int(not is_exact))

    def __sub__(self, other: Enclosure) -> Enclosure:
        return self + -other

    def __mul__(self, other: Enclosure) -> Enclosure:
        product = self.value * other.value
        inherited = self.roundings + other.roundings
        is_exact = not inherited and _are_float32(self.value, other.value, product)
        return _enclosure(product, self.magnitude * other.magnitude, inherited + int(not is_exact))

    def __truediv__(self, other: Enclosure) -> Enclosure:
        quotient = self.value / other.value
        are_exact = not (self.roundings or other.roundings) and _are_float32(self.value, other.value, quotient)
        if are_exact and _all(quotient * other.value == self.value):
            return Enclosure.of(quotient)
        return self * apply("reciprocal", other)  # A runtime may divide in either way.


def _enclosure(value: Array, magnitude: Array, roundings: int) -> Enclosure:
    if roundings > _MOST_ROUNDINGS:
        raise NoEnclosure("its constant result is rounded too often to be bounded")
    if roundings:
        magnitude = np.where(magnitude == 0, 0, np.maximum(magnitude, _SMALLEST_MAGNITUDE))
    return Enclosure(np.asarray(value), np.broadcast_to(magnitude, np.shape(value)), roundings)


def _all(*conditions: Array) -> bool:
    return all(np.all(condition) for condition in conditions)


def _are_float32(*arrays: Array) -> bool:
    """Whether float32 holds them, and none is subnormal. Float64 then holds any product of two exactly."""
    smallest = np.finfo(np.float32).tiny
    return all(_all(np.float32(array) == array, (array == 0) | (np.abs(array) >= smallest)) for array in arrays)


def sum_of_products(operation: Callable[..., Array], *operands: Enclosure) -> Enclosure:
    """For an `operation` that adds up products of one element of each operand, such as `np.matmul` or `np.sum`."""
    value = operation(*(operand.value for operand in operands))
    magnitude = operation(*(operand.magnitude for operand in operands))
    inherited = sum(operand.roundings for operand in operands)
    are_whole = all(_all(operand.value % 1 == 0) for operand in operands)
    if _all(magnitude == 0) or (are_whole and not inherited and _all(magnitude <= _LARGEST_WHOLE)):
        return Enclosure.of(value)
    terms = int(np.max(operation(*(np.ones(operand.value.shape) for operand in operands))))
    return _enclosure(value, magnitude, inherited + terms + len(operands))


def matrix_product(
    left: Enclosure, right: Enclosure, shift: Enclosure | None, alpha: Enclosure, beta: Enclosure
) -> Enclosure:
    """`alpha * left @ right + beta * shift`, as BLAS's GEMM."""
    product = sum_of_products(np.matmul, left, right) * alpha
    if shift is None:
        return product
    # A runtime may add the products to the shift one by one.
    terms = left.value.shape[-1]
    return product.rounded(terms) + (shift * beta).rounded(terms)


def mean(add_up: Callable[[Array], Array], operand: Enclosure) -> Enclosure:
    """Along the axes that `add_up` sums over."""
    total = sum_of_products(add_up, operand)
    if not total.value.size:
        return total
    count = operand.value.size // total.value.size
    return total.rounded(count) / Enclosure.of(count)


def product(multiply: Callable[[Array], Array], operand: Enclosure) -> Enclosure:
    """For an operation that multiplies elements together, such as `np.prod` or `np.cumprod`."""
    sizes = np.where(operand.magnitude == 0, 1, operand.magnitude)
    smallest = multiply(np.minimum(sizes, 1))  # Of the partial products, in any order.
    largest = multiply(np.maximum(sizes, 1))
    if not _all(smallest >= _SMALLEST_MAGNITUDE, largest <= 1 / _SMALLEST_MAGNITUDE):
        raise NoEnclosure("a partial product of its constants may be too large or too small to be bounded")
    value = multiply(operand.value)
    if not operand.roundings and _all(operand.value % 1 == 0, largest <= _LARGEST_WHOLE):
        return Enclosure.of(value)
    # With each element at 1 + d, a product of n elements is just over 1 + n d.
    factors = int(np.max(multiply(np.full(sizes.shape, 1 + 2.0**-40)) - 1, initial=0) * 2.0**40 + 0.5)
    return _enclosure(value, multiply(operand.magnitude), factors * (operand.roundings + 1))


def progression(start: Enclosure, step: Enclosure, count: int) -> Enclosure:
    """A runtime may multiply the step, or add it again and again."""
    if not count:
        return Enclosure.of(np.zeros(0))
    terms = joined(lambda first, rest: np.append(first, np.full(count - 1, rest)), [start, step])
    return sum_of_products(np.cumsum, terms)


def selection(operation: Callable[..., Array], largest: Callable[..., Array], *operands: Enclosure) -> Enclosure:
    """For an `operation` that takes maxima or minima. `largest` gives the largest of the elements that it compares."""
    value = operation(*(operand.value for operand in operands))
    if not any(operand.roundings for operand in operands):
        return Enclosure.of(value)
    errors = largest(
        *(operand.magnitude if operand.roundings else np.zeros(operand.value.shape) for operand in operands)
    )
    return _enclosure(value, np.maximum(errors, np.abs(value)), max(operand.roundings for operand in operands))


def extremum(choose: np.ufunc, *operands: Enclosure) -> Enclosure:
    """Element by element. `choose` is `np.maximum` or `np.minimum`."""
    return selection(lambda *arrays: reduce(choose, arrays), lambda *arrays: reduce(np.maximum, arrays), *operands)


def clipped(value: Enclosure, floor: Enclosure | None = None, ceiling: Enclosure | None = None) -> Enclosure:
    raised = extremum(np.maximum, value, floor) if floor else value
    return extremum(np.minimum, raised, ceiling) if ceiling else raised


def decided(step: Callable[..., Array], *operands: Enclosure) -> Array:
    """The result of a step function that is monotone in each operand, if no rounding can change it."""
    first, *others = (step(*corner) for corner in itertools.product(*(operand.ends for operand in operands)))
    if not all(np.array_equal(first, other) for other in others):
        raise NoEnclosure(DEPENDS_ON_ROUNDING)
    return np.asarray(first)


def are_equal(left: Enclosure, right: Enclosure) -> Array:
    """Element by element, if no rounding can change it."""
    return np.asarray(decided(np.less_equal, left, right) & decided(np.greater_equal, left, right))


def arg_max(operand: Enclosure, axis: int | None) -> Array:
    """The first place of the largest element, if no rounding can change it. The axis is kept."""
    lower, upper = map(np.atleast_1d, operand.ends)
    candidates = np.sum(upper >= np.max(lower, axis, keepdims=True), axis)
    if operand.roundings and np.any(candidates != 1):
        raise NoEnclosure(DEPENDS_ON_ROUNDING)
    return np.asarray(np.argmax(np.atleast_1d(operand.value), axis, keepdims=True))


def quantized(operand: Enclosure, scale: Enclosure, zero: Enclosure, least: int, most: int) -> Enclosure:
    """`round(operand / scale) + zero`, clipped, for operands in float32. It holds only in a proof for float32.

    Near a tie, a runtime may take the other whole number. That element gets a magnitude whose error covers the step.
    """
    ratio = operand / scale
    ratio.require_finite(np.float32)
    # The float64 quotient of two exact float32 numbers is on the same side of each tie as the real one.
    quotient = operand.value / scale.value
    is_near_tie = np.abs(np.abs(quotient) % 1 - 0.5) <= ratio.radius * 2.0**-26  # The float64 share of the error.
    if zero.roundings or ((operand.roundings or scale.roundings) and is_near_tie.any()):
        raise NoEnclosure(DEPENDS_ON_ROUNDING)
    value = np.clip(np.round(quotient) + zero.value, least, most)
    # A runtime may multiply by the reciprocal, and add the zero point before it rounds.
    lower, upper = (np.clip(np.round(end), least, most) for end in (ratio.rounded(2) + zero).ends)
    steps = np.maximum(upper - value, value - lower)
    if not steps.any():
        return Enclosure.of(value)
    return _enclosure(value, np.abs(value) + steps * 2.0**24 / _STEP_ROUNDINGS, _STEP_ROUNDINGS)


def joined(operation: Callable[..., Array], operands: Sequence[Enclosure]) -> Enclosure:
    """For an `operation` that only moves the elements of several operands."""
    value = operation(*(operand.value for operand in operands))
    magnitude = operation(*(operand.magnitude for operand in operands))
    return Enclosure(np.asarray(value), np.asarray(magnitude), max(operand.roundings for operand in operands))


def where(condition: Array, chosen: Enclosure, other: Enclosure) -> Enclosure:
    def choose(first: Array, second: Array) -> Array:
        return np.where(condition, first, second)

    return joined(choose, [chosen, other])


class _Function(NamedTuple):
    value: Callable[[Floats], Array]
    lipschitz: Callable[[Floats, Floats], Array | float]  # The largest slope between two ends, or infinity.
    roundings: int = FUNCTION_ROUNDINGS
    has_absolute_error: bool = False  # Runtimes approximate it to a fixed number of places.


def _least_size(lower: Floats, upper: Floats) -> Array:
    return np.maximum(np.maximum(lower, -upper), 0)


def _one(lower: Floats, upper: Floats) -> float:
    return 1.0


def _arcsine_slope(lower: Floats, upper: Floats) -> Array:
    return np.asarray(np.maximum(1 - np.maximum(-lower, upper) ** 2, 0) ** -0.5)


FUNCTIONS: dict[str, _Function] = {
    "abs": _Function(np.abs, _one, 0),
    "acos": _Function(np.arccos, _arcsine_slope, has_absolute_error=True),
    "asin": _Function(np.arcsin, _arcsine_slope, has_absolute_error=True),
    "asinh": _Function(np.arcsinh, _one, has_absolute_error=True),
    "atan": _Function(np.arctan, _one, has_absolute_error=True),
    "cos": _Function(np.cos, _one, has_absolute_error=True),
    "erf": _Function(np.vectorize(math.erf, [float]), lambda lower, upper: 1.13, has_absolute_error=True),
    "exp": _Function(np.exp, lambda lower, upper: np.exp(upper)),
    "log": _Function(np.log, lambda lower, upper: 1 / np.maximum(lower, 0), has_absolute_error=True),
    "reciprocal": _Function(np.reciprocal, lambda lower, upper: _least_size(lower, upper) ** -2.0, 1),
    "relu": _Function(lambda x: np.maximum(x, 0), lambda lower, upper: np.where(upper < 0, 0.0, 1.0), 0),
    "sigmoid": _Function(lambda x: 1 / (1 + np.exp(-x)), _one, has_absolute_error=True),
    "sin": _Function(np.sin, _one, has_absolute_error=True),
    "softplus": _Function(lambda x: np.logaddexp(0, x), _one, has_absolute_error=True),
    "sqrt": _Function(np.sqrt, lambda lower, upper: 0.5 / np.sqrt(np.maximum(lower, 0)), 1),
    "tanh": _Function(np.tanh, _one, has_absolute_error=True),
}


def apply(name: str, argument: Enclosure) -> Enclosure:
    """One of `FUNCTIONS`. The argument's error grows by at most the function's Lipschitz constant around it."""
    function = FUNCTIONS[name]
    value = np.asarray(function.value(argument.value))
    if not argument.roundings and _is_exact(name, argument.value, value):
        return Enclosure.of(value)
    magnitude = np.abs(value) + function.has_absolute_error
    if name == "exp":  # It may underflow to zero.
        magnitude = np.maximum(magnitude, _SMALLEST_MAGNITUDE)
    if argument.roundings:
        slope = function.lipschitz(argument.value - argument.radius, argument.value + argument.radius)
        magnitude = np.maximum(magnitude, np.where(argument.magnitude == 0, 0, slope * argument.magnitude))
    return _enclosure(value, magnitude, argument.roundings + function.roundings)


def _is_exact(name: str, argument: Floats, value: Floats) -> bool:
    if name == "reciprocal":
        return _are_float32(argument, value) and _all(value * argument == 1)
    if name == "sqrt":
        return _are_float32(argument, value) and _all(value * value == argument)
    return not FUNCTIONS[name].roundings
