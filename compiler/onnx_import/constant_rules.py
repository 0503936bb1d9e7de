"""The enclosure of each ONNX operator on constants. A rule takes the attributes that it honours by keyword."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from propc.compiler import enclosed_functions as functions
from propc.compiler import enclosure
from propc.compiler.enclosed_functions import ONE, ZERO
from propc.compiler.enclosure import Enclosure, NoEnclosure
from propc.compiler.onnx_import.values import DEFAULT_EPSILON, DEFAULT_HARD_SLOPE, DEFAULT_LEAK, Shape
from propc.speclang.numbers import Array

_NORM_ROUNDINGS = 4  # A runtime may take the reciprocal and the root in one step.


def _cast(
    value: Enclosure, _like: Enclosure | None = None, *, to: int = 0, saturate: int = 1, round_mode: str = "up"
) -> Enclosure:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return value.rounded()


def _clip(
    value: Enclosure,
    floor: Enclosure | None = None,
    ceiling: Enclosure | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Enclosure:
    return enclosure.clipped(
        value, floor if min is None else Enclosure.of(min), ceiling if max is None else Enclosure.of(max)
    )


def _gemm(
    left: Enclosure,
    right: Enclosure,
    shift: Enclosure | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Enclosure:
    left = left.moved(np.transpose) if transA else left
    right = right.moved(np.transpose) if transB else right
    return enclosure.matrix_product(left, right, shift, Enclosure.of(alpha), Enclosure.of(beta))


def _einsum(*operands: Enclosure, equation: str) -> Enclosure:
    return enclosure.sum_of_products(partial(np.einsum, equation, optimize=True), *operands)


def _sum(*terms: Enclosure) -> Enclosure:
    stacked = enclosure.joined(lambda *arrays: np.stack(np.broadcast_arrays(*arrays)), terms)
    return enclosure.sum_of_products(lambda array: np.asarray(array.sum(axis=0)), stacked)


def _whole_numbers(operand: Enclosure) -> tuple[int, ...]:
    return tuple(map(int, enclosure.decided(np.trunc, operand).ravel()))


def _cumulative_sum(value: Enclosure, axis: Enclosure, *, exclusive: int = 0, reverse: int = 0) -> Enclosure:
    (along,) = _whole_numbers(axis)

    def add_up(array: Array) -> Array:
        rows = np.moveaxis(array, along, 0)
        sums = np.cumsum(rows[::-1] if reverse else rows, axis=0)
        if exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        return np.moveaxis(sums[::-1] if reverse else sums, 0, along)

    return enclosure.sum_of_products(add_up, value)


def _spread(parameter: Enclosure, shape: Shape, axis: int, block_size: int) -> Enclosure:
    """A scale or zero point, so that it broadcasts to `shape`."""

    def spread(array: Array) -> Array:
        if array.size == 1:
            return array.reshape(())
        if block_size:
            return np.take(array, np.arange(shape[axis]) // block_size, axis)
        return array.reshape(-1, *[1] * (len(shape) - axis % len(shape) - 1))

    return parameter.moved(spread)


def _quantize(
    values: Enclosure,
    scale: Enclosure,
    zero: Enclosure | None = None,
    *,
    limits: np.iinfo[Any],  # Of the result's type, which is no attribute.
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Enclosure:
    if precision not in (0, TensorProto.FLOAT):
        raise NoEnclosure("its attribute `precision` is not float32")
    scale, zero = (_spread(own, values.value.shape, axis, block_size) for own in (scale, zero or ZERO))
    return enclosure.quantized(values, scale, zero, limits.min, limits.max)


def _dequantize(
    values: Enclosure,
    scale: Enclosure,
    zero: Enclosure | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Enclosure:
    scale, zero = (_spread(own, values.value.shape, axis, block_size) for own in (scale, zero or ZERO))
    return (values - zero) * scale


def _range_counts(*operands: Array) -> Array:
    """`ceil((limit - start) / step)` over the reals, in float64, in float32, and with only the span in float32."""
    start, limit, step = (operand.item() for operand in operands)
    short_span = np.float32(limit) - np.float32(start)
    rounded = [(limit - start) / step, short_span / np.float32(step), float(short_span) / step]
    if not np.isfinite(rounded).all():
        raise NoEnclosure("its length may overflow")
    real = (Fraction(limit) - Fraction(start)) / Fraction(step)
    return np.array([max(math.ceil(quotient), 0) for quotient in (real, *rounded)])


def _range(start: Enclosure, limit: Enclosure, step: Enclosure, *, stash_type: int = 1) -> Enclosure:
    """`stash_type` concerns only 16-bit floats."""
    enclosure.decided(np.sign, step)  # The count is monotone only while the step keeps its sign.
    counts = set(enclosure.decided(_range_counts, start, limit, step).tolist())
    if len(counts) > 1:
        raise NoEnclosure(enclosure.DEPENDS_ON_ROUNDING)
    return enclosure.progression(start, step, counts.pop())


def _selu(value: Enclosure, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Enclosure:
    return functions.elu(value, Enclosure.of(alpha), Enclosure.of(gamma))


def _hard_sigmoid(value: Enclosure, *, alpha: float = DEFAULT_HARD_SLOPE, beta: float = 0.5) -> Enclosure:
    return enclosure.clipped(value * Enclosure.of(alpha) + Enclosure.of(beta), ZERO, ONE)


def _thresholded_relu(value: Enclosure, *, alpha: float = 1.0) -> Enclosure:
    return enclosure.where(enclosure.decided(np.greater, value, Enclosure.of(alpha)), value, ZERO)


def _axes_from(axis: int, value: Enclosure) -> tuple[int, ...]:
    return tuple(range(axis % value.value.ndim, value.value.ndim))


def _layer_normalization(
    value: Enclosure,
    scale: Enclosure,
    bias: Enclosure | None = None,
    *,
    axis: int = -1,
    epsilon: float = DEFAULT_EPSILON,
    stash_type: int = TensorProto.FLOAT,
) -> Enclosure:
    if stash_type != TensorProto.FLOAT:
        raise NoEnclosure("its attribute `stash_type` is not float32")
    return functions.layer_norm(value, _axes_from(axis, value), Enclosure.of(epsilon), scale, bias)


def _lp_normalization(value: Enclosure, *, axis: int = -1, p: int = 2) -> Enclosure:
    """ONNX allows only the orders 1 and 2, and leaves a row of zeros as it is."""
    along = partial(partial, axis=axis, keepdims=True)
    norm = _norm_1(value, along) if p == 1 else _norm_2(value, along)
    return (value / enclosure.where(norm.magnitude == 0, ONE, norm)).rounded(_NORM_ROUNDINGS)


_Along = Callable[..., Callable[[Array], Array]]  # Gives a NumPy reduction its axes.


def _reduction(combine: Callable[[Enclosure, _Along], Enclosure]) -> Callable[..., Enclosure]:
    def rule(
        value: Enclosure,
        given_axes: Enclosure | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Enclosure:
        listed = _whole_numbers(given_axes) if given_axes else tuple(axes)
        axis = listed if listed or noop_with_empty_axes else None
        return combine(value, partial(partial, axis=axis, keepdims=bool(keepdims)))

    return rule


def _total(value: Enclosure, along: _Along) -> Enclosure:
    return enclosure.sum_of_products(along(np.sum), value)


def _norm_1(value: Enclosure, along: _Along) -> Enclosure:
    return _total(enclosure.apply("abs", value), along)


def _norm_2(value: Enclosure, along: _Along) -> Enclosure:
    return enclosure.apply("sqrt", _total(value * value, along))


_ENCLOSURES: dict[str, Callable[..., Enclosure]] = {
    **{name.capitalize(): rule for name, rule in functions.UNARY.items()},
    "Add": Enclosure.__add__,
    "Cast": _cast,
    "CastLike": _cast,
    "Celu": lambda value, *, alpha=1.0: functions.celu(value, Enclosure.of(alpha)),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "DequantizeLinear": _dequantize,
    "Div": Enclosure.__truediv__,
    "Einsum": _einsum,
    "Elu": lambda value, *, alpha=1.0: functions.elu(value, Enclosure.of(alpha)),
    "Gelu": functions.gelu,
    "Gemm": _gemm,
    "HardSigmoid": _hard_sigmoid,
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": lambda value, *, alpha=DEFAULT_LEAK: functions.leaky_relu(value, Enclosure.of(alpha)),
    "LogSoftmax": lambda value, *, axis=-1: functions.log_softmax(value, axis),
    "LpNormalization": _lp_normalization,
    "MatMul": partial(enclosure.sum_of_products, np.matmul),
    "Max": partial(enclosure.extremum, np.maximum),
    "Min": partial(enclosure.extremum, np.minimum),
    "Mul": Enclosure.__mul__,
    "Neg": Enclosure.__neg__,
    "Pow": functions.power,
    "PRelu": functions.leaky_relu,
    "QuantizeLinear": _quantize,
    "Range": _range,
    "ReduceL1": _reduction(_norm_1),
    "ReduceL2": _reduction(_norm_2),
    "ReduceMax": _reduction(lambda value, along: enclosure.selection(along(np.max), along(np.max), value)),
    "ReduceMean": _reduction(lambda value, along: enclosure.mean(along(np.sum), value)),
    "ReduceMin": _reduction(lambda value, along: enclosure.selection(along(np.min), along(np.max), value)),
    "ReduceProd": _reduction(lambda value, along: enclosure.product(along(np.prod), value)),
    "ReduceSum": _reduction(_total),
    "ReduceSumSquare": _reduction(lambda value, along: _total(value * value, along)),
    "Selu": _selu,
    "Softmax": lambda value, *, axis=-1: functions.softmax(value, axis),
    "Sub": Enclosure.__sub__,
    "Sum": _sum,
    "ThresholdedRelu": _thresholded_relu,
}
_BEFORE_OPSET_13: dict[str, Callable[..., Enclosure]] = {
    "LogSoftmax": lambda value, *, axis=1: functions.log_softmax(value, _axes_from(axis, value)),
    "Softmax": lambda value, *, axis=1: functions.softmax(value, _axes_from(axis, value)),
}


def enclosure_rule(name: str, opset: int) -> Callable[..., Enclosure] | None:
    if opset < 13 and name in _BEFORE_OPSET_13:
        return _BEFORE_OPSET_13[name]
    return _ENCLOSURES.get(name)


def _arg_max(value: Enclosure, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """An enclosed value with a tie is undecided, so `select_last_index` changes nothing."""
    return enclosure.arg_max(value, axis)


def _arg_min(value: Enclosure, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return enclosure.arg_max(-value, axis)


# Step functions of enclosed values. Each gives its elements in order, if no rounding can change them.
STEPS: dict[str, Callable[..., Array]] = {
    "ArgMax": _arg_max,
    "ArgMin": _arg_min,
    "Ceil": partial(enclosure.decided, np.ceil),
    "Equal": enclosure.are_equal,
    "Floor": partial(enclosure.decided, np.floor),
    "Greater": partial(enclosure.decided, np.greater),
    "GreaterOrEqual": partial(enclosure.decided, np.greater_equal),
    "Less": partial(enclosure.decided, np.less),
    "LessOrEqual": partial(enclosure.decided, np.less_equal),
    "Round": partial(enclosure.decided, np.round),
    "Sign": partial(enclosure.decided, np.sign),
}
