"""IEEE 754 rounding toward minus infinity, in the arrays' own float type. Negation gives the other direction."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np

from propc.speclang.numbers import Array, Bools, FloatType

Exact = Sequence[Decimal] | Sequence[Fraction]


def _step_down(values: Array, where: Bools) -> Array:
    return np.where(where, np.nextafter(values, values.dtype.type(-np.inf)), values)


@np.errstate(all="ignore")
def round_outward(lo: Exact, hi: Exact, dtype: FloatType) -> tuple[Array, Array]:
    """The smallest `dtype` box around an exact one."""
    low, high = (np.array(list(map(float, end))).astype(dtype) for end in (lo, hi))
    too_high = np.array([near > exact for near, exact in zip(low.tolist(), lo, strict=True)], np.bool_)
    too_low = np.array([near < exact for near, exact in zip(high.tolist(), hi, strict=True)], np.bool_)
    return _step_down(low, too_high), -_step_down(-high, too_low)


@np.errstate(all="ignore")
def add_down(a: Array, b: Array) -> Array:
    total, a_is_larger = a + b, np.abs(a) >= np.abs(b)
    # With the larger operand first, `total - larger` is exact, and so shows which way the sum was rounded.
    return _step_down(total, total - np.where(a_is_larger, a, b) > np.where(a_is_larger, b, a))


def _split(values: Array) -> tuple[Array, Array]:
    """Two parts, each short enough for their products to be exact."""
    scaled = values * values.dtype.type(2 ** (np.finfo(values.dtype).nmant // 2 + 1) + 1)
    head = scaled - (scaled - values)
    return head, values - head


@np.errstate(all="ignore")
def multiply_down(a: Array, b: Array) -> Array:
    # Dekker's exact product, on the significands alone so that it can neither overflow nor underflow.
    (a, a_exponent), (b, b_exponent) = np.frexp(a), np.frexp(b)
    (a_head, a_tail), (b_head, b_tail), product = _split(a), _split(b), a * b
    error = a_head * b_head - product + a_head * b_tail + a_tail * b_head + a_tail * b_tail
    product, exponent = _step_down(product, error < 0), a_exponent + b_exponent
    scaled = np.ldexp(product, exponent)
    return _step_down(scaled, np.ldexp(scaled, -exponent) > product)
