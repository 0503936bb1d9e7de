"""The enclosure of each torch operator that a module may apply to its weights.

A rule gets the operator's arguments by name, with each tensor and each number that is computed with as an `Enclosure`.
It returns the first result, in the right order but maybe not in its shape. `NoEnclosure` says why it cannot.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from propc.compiler import enclosed_functions as functions
from propc.compiler import enclosure
from propc.compiler.enclosed_functions import ONE, ZERO
from propc.compiler.enclosure import FUNCTION_ROUNDINGS, Enclosure, NoEnclosure, decided, sum_of_products
from propc.speclang.numbers import Array

Axes = int | Sequence[int] | None
Rule = Callable[..., Enclosure]

_TWENTY = Enclosure.of(20.0)
_DEFAULT_LEAK = Enclosure.of(0.01).rounded()


def _along(reduce: Callable[..., Array], dim: Axes) -> Callable[[Array], Array]:
    """Torch's reading of `dim`: no axes mean all, and a scalar has an axis 0."""
    axis = dim if isinstance(dim, int) else tuple(dim) if dim else None
    return lambda array: reduce(np.atleast_1d(array), axis=axis, keepdims=True)


def _function(name: str) -> Rule:
    return lambda self: functions.UNARY[name](self)


def _sqrt(self: Enclosure) -> Enclosure:
    root = enclosure.apply("sqrt", self)
    return root.rounded() if root.roundings else root  # Vector libraries promise one ulp, which is two roundings.


def _rsqrt(self: Enclosure) -> Enclosure:
    return enclosure.apply("reciprocal", _sqrt(self)).rounded(2)


def _add(self: Enclosure, other: Enclosure, alpha: Enclosure | None = None) -> Enclosure:
    return self + (other * alpha if alpha else other)


def _div(self: Enclosure, other: Enclosure, rounding_mode: str | None = None) -> Enclosure:
    if rounding_mode:
        raise NoEnclosure("it rounds")
    # Torch may multiply by the reciprocal of a scalar, which rounds even where the quotient is exact.
    return self / other if other.value.ndim else self * enclosure.apply("reciprocal", other)


def _pow(self: Enclosure, exponent: Enclosure) -> Enclosure:
    """Torch has kernels of their own for these scalar exponents."""
    special: dict[float, Rule] = {
        1: lambda base: base,
        0.5: _sqrt,
        -0.5: _rsqrt,
        -1: _function("reciprocal"),
        -2: lambda base: enclosure.apply("reciprocal", base * base),
    }
    if not exponent.roundings and not exponent.value.ndim and float(exponent.value) in special:
        return special[float(exponent.value)](self).rounded(FUNCTION_ROUNDINGS)
    return functions.power(self, exponent)


def _softplus(self: Enclosure, beta: Enclosure = ONE, threshold: Enclosure = _TWENTY) -> Enclosure:
    scaled = self * beta
    return enclosure.where(decided(np.greater, scaled, threshold), self, enclosure.apply("softplus", scaled) / beta)


def _softmax(normalise: Callable[[Enclosure, int], Enclosure]) -> Rule:
    return lambda self, dim, half_to_float: normalise(self.moved(np.atleast_1d), dim)


def _layer_norm(
    input: Enclosure, normalized_shape: Sequence[int], weight: Enclosure | None, bias: Enclosure | None, eps: float
) -> Enclosure:
    axes = tuple(range(-len(normalized_shape), 0))
    return functions.layer_norm(input, axes, Enclosure.of(eps).rounded(), weight, bias)


def _addmm(
    self: Enclosure, mat1: Enclosure, mat2: Enclosure, beta: Enclosure = ONE, alpha: Enclosure = ONE
) -> Enclosure:
    return enclosure.matrix_product(mat1, mat2, self, alpha, beta)


def _sum(self: Enclosure, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Enclosure:
    return sum_of_products(_along(np.sum, dim), self)


def _mean(self: Enclosure, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Enclosure:
    return enclosure.mean(_along(np.sum, dim), self)


def _cumsum(self: Enclosure, dim: int, dtype: object = None) -> Enclosure:
    return sum_of_products(partial(np.cumsum, axis=dim), self)


def _norm(self: Enclosure, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Enclosure:
    if ord == 2:
        return _sqrt(_sum(self * self, dim))
    if ord == 1:
        return _sum(enclosure.apply("abs", self), dim)
    if ord == np.inf:
        return _largest(enclosure.apply("abs", self), dim=dim)
    raise NoEnclosure(f"it is a norm of order {ord}")


def _weight_norm(v: Enclosure, g: Enclosure, dim: int = 0) -> Enclosure:
    others = [axis for axis in range(v.value.ndim) if axis != dim % v.value.ndim]
    norms = _norm(v, dim=others) if others else _sqrt(v * v)
    gains = g.moved(lambda array: array.reshape(norms.value.shape))
    return (v * gains / norms).rounded(2)  # The three factors may be taken in any order.


def _extremum(choose: np.ufunc) -> Rule:
    def rule(self: Enclosure, other: Enclosure | None = None, dim: Axes = None, keepdim: bool = False) -> Enclosure:
        if other:
            return enclosure.extremum(choose, self, other)
        return enclosure.selection(_along(choose.reduce, dim), _along(np.max, dim), self)

    return rule


_largest, _smallest = _extremum(np.maximum), _extremum(np.minimum)


def _clamp(self: Enclosure, min: Enclosure | None = None, max: Enclosure | None = None) -> Enclosure:
    return enclosure.clipped(self, min, max)


def _arange(end: Enclosure, start: Enclosure = ZERO, step: Enclosure = ONE) -> Enclosure:
    """Torch counts the elements from these Python numbers in float64, before it rounds them to the result's type."""
    return enclosure.progression(start, step, int(np.ceil((end.value - start.value) / step.value)))


def _linspace(start: Enclosure, end: Enclosure, steps: int) -> Enclosure:
    """Torch counts up from the start and down from the end."""
    step = _div(end - start, Enclosure.of(max(steps - 1, 1)))
    upward = enclosure.progression(start, step, steps)
    downward = enclosure.progression(end, -step, steps).moved(np.flip)
    magnitude = np.maximum(upward.magnitude, downward.magnitude)
    return Enclosure(upward.value, magnitude, max(upward.roundings, downward.roundings))


def _comparison(compare: np.ufunc) -> Rule:
    return lambda self, other: Enclosure.of(decided(compare, self, other))


def _equal(self: Enclosure, other: Enclosure) -> Enclosure:
    return Enclosure.of(enclosure.are_equal(self, other))


def _step(function: Callable[[Array], Any]) -> Rule:
    return lambda self: Enclosure.of(decided(function, self))


def _arg_max(self: Enclosure, dim: int | None = None, keepdim: bool = False) -> Enclosure:
    """Torch documents that the first of equal values wins."""
    return Enclosure.of(enclosure.arg_max(self, dim))


COMPARISONS: dict[str, Rule] = {
    "eq": _equal,
    "ge": _comparison(np.greater_equal),
    "gt": _comparison(np.greater),
    "le": _comparison(np.less_equal),
    "lt": _comparison(np.less),
    "ne": lambda self, other: ONE - _equal(self, other),
}
RULES: dict[str, Rule] = {
    **{name: _function(name) for name in functions.UNARY},
    **COMPARISONS,
    **dict.fromkeys(["amax", "max", "maximum"], _largest),
    **dict.fromkeys(["amin", "min", "minimum"], _smallest),
    **dict.fromkeys(["bmm", "mm"], lambda self, mat2: sum_of_products(np.matmul, self, mat2)),
    **dict.fromkeys(["clamp", "clamp_max", "clamp_min"], _clamp),
    "_log_softmax": _softmax(functions.log_softmax),
    "_softmax": _softmax(functions.softmax),
    "_weight_norm_interface": _weight_norm,
    "add": _add,
    "addmm": _addmm,
    "arange": _arange,
    "argmax": _arg_max,
    "argmin": lambda self, dim=None, keepdim=False: _arg_max(-self, dim),
    "celu": lambda self, alpha=ONE: functions.celu(self, alpha),
    "ceil": _step(np.ceil),
    "cumprod": lambda self, dim: enclosure.product(partial(np.cumprod, axis=dim), self),
    "cumsum": _cumsum,
    "div": _div,
    "dot": lambda self, tensor: sum_of_products(np.dot, self, tensor),
    "elu": lambda self, alpha=ONE, scale=ONE, input_scale=ONE: functions.elu(self, alpha, scale, input_scale),
    "floor": _step(np.floor),
    "gelu": lambda self, approximate="none": functions.gelu(self, approximate=approximate),
    "hardtanh": lambda self, min_val=-ONE, max_val=ONE: enclosure.clipped(self, min_val, max_val),
    "leaky_relu": lambda self, negative_slope=_DEFAULT_LEAK: functions.leaky_relu(self, negative_slope),
    "linalg_vector_norm": _norm,
    "linspace": _linspace,
    "mean": _mean,
    "mul": lambda self, other: self * other,
    "mv": lambda self, vec: sum_of_products(np.matmul, self, vec),
    "native_layer_norm": _layer_norm,
    "neg": lambda self: -self,
    "norm": lambda self, p=2, dim=None, keepdim=False: _norm(self, 2 if p is None else p, dim),
    "pow": _pow,
    "prod": lambda self, dim=None, keepdim=False: enclosure.product(_along(np.prod, dim), self),
    "round": _step(np.round),
    "rsqrt": _rsqrt,
    "rsub": lambda self, other, alpha=None: _add(other, -self, alpha),
    "sgn": _step(np.sign),
    "sign": _step(np.sign),
    "silu": lambda self: (self * enclosure.apply("sigmoid", self)).rounded(),
    "softplus": _softplus,
    "sqrt": _sqrt,
    "sub": lambda self, other, alpha=None: _add(self, -other, alpha),
    "sum": _sum,
    "trunc": _step(np.trunc),
    "vdot": lambda self, other: sum_of_products(np.dot, self, other),
}
