"""Rules for casts, and for whole numbers that depend on the input: enough to pick classes, compare and count.

Integer arithmetic differs from that of floats, so only moves and `TAKE_INTEGERS` ever see such a tensor.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from propc.compiler import net
from propc.compiler.onnx_import.builder import Builder, check_size
from propc.compiler.onnx_import.values import (
    LARGEST_WHOLE,
    Computed,
    Known,
    Unsupported,
    Value,
    Whole,
    exact,
    number,
    numbered,
)


def _tagged(build: Builder, value: Value, low: float, high: float, is_float: bool = False) -> Computed:
    if max(-low, high) > LARGEST_WHOLE:
        raise Unsupported(f"its whole numbers may exceed {LARGEST_WHOLE:,}")
    return replace(build.computed(value), whole=Whole(low, high, is_float))


def _whole(value: Value) -> Whole:
    if isinstance(value, Computed) and value.whole:
        return value.whole
    if isinstance(value, Known) and not value.error and (value.array % 1 == 0).all():
        return Whole(float(value.array.min()), float(value.array.max()), value.array.dtype.kind == "f")
    raise Unsupported("an operand is not known to hold whole numbers")


def _is_zero(build: Builder, whole: Value) -> Value:
    """1 or 0. It is continuous, so the checker's rounding noise cannot make it jump."""
    return build.relu(build.subtract(number(1), build.sum(build.relu(whole), build.relu(build.negated(whole)))))


def _arg_max(build: Builder, value: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    """The sum of each place times whether it beats all others."""
    axis, width = axis % len(value.shape), value.shape[axis]
    shape = (*value.shape[:axis], *[1] * keepdims, *value.shape[axis + 1 :])
    if width == 1:
        return Known(np.zeros(shape, np.int64))
    check_size(value.size * width)
    rows, places = np.moveaxis(numbered(value.shape), axis, -1), np.arange(1, width)[:, None]
    rivals = (places + np.arange(1, width)) % width
    signs = build.function(
        "sign", build.subtract(build.pick([value], rows[..., places]), build.pick([value], rows[..., rivals]))
    )
    # Against a rival that takes ties, a win is `relu(sign)`. Against any other, it is `1 - relu(-sign)`.
    sides = Known(np.where((rivals < places) != bool(select_last_index), 1.0, -1.0))
    wins = build.sum_of_last_axis(build.multiply(build.relu(build.multiply(signs, sides)), sides))
    is_best = build.relu(build.sum(wins, Known((sides.array < 0).sum(axis=1) - (width - 2))))
    return _tagged(build, build.reshaped(build.dense(is_best, Known(places)), shape), 0, width - 1)


def _arg_min(build: Builder, value: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return _arg_max(build, build.negated(value), axis=axis, keepdims=keepdims, select_last_index=select_last_index)


def _one_hot(build: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    pair, count, own = exact(values, "pair of values"), int(exact(depth, "depth").item()), _whole(values)
    off, on = pair.tolist()
    if pair.dtype not in (np.float32, np.int32, np.int64):
        raise Unsupported(f"its values are of type {pair.dtype}")
    if _whole(indices).low < 0:
        raise Unsupported("its indices may be negative")
    check_size(indices.size * count)
    if pair.dtype == np.float32:
        build.dtype = np.float32
    is_on = _is_zero(build, build.subtract(build.reshaped(indices, (*indices.shape, 1)), Known(np.arange(count))))
    if (off, on) != (0, 1):
        is_on = build.sum(build.multiply(is_on, number(on - off)), number(off))
    return _tagged(
        build, build.rearranged(is_on, lambda array: np.moveaxis(array, -1, axis)), own.low, own.high, own.is_float
    )


def _equal(build: Builder, left: Value, right: Value) -> Value:
    if min(max(-own.low, own.high) for own in map(_whole, (left, right))) > LARGEST_WHOLE:
        raise Unsupported("both of its operands may overflow")
    return _tagged(build, _is_zero(build, build.subtract(left, right)), 0, 1)


def _truncated_inputs(build: Builder, value: Computed) -> Computed:
    """Its range is left infinite, so it can only be compared with small numbers.

    An overflow then does no harm: processors give one of the type's ends, which equals none of those either.
    """
    above, below = (build.relu(build.function("floor", side)) for side in (value, build.negated(value)))
    return replace(build.subtract(above, below), whole=Whole(-math.inf, math.inf, False))


def _cast(build: Builder, value: Computed, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    is_float, is_integer = to in (TensorProto.FLOAT, TensorProto.DOUBLE), to in (TensorProto.INT32, TensorProto.INT64)
    build.has_doubles |= to == TensorProto.DOUBLE
    if to == TensorProto.FLOAT:
        build.dtype = np.float32
    if (own := value.whole) and (is_float or is_integer or (to == TensorProto.BOOL and own.low >= 0 and own.high <= 1)):
        return _tagged(build, value, own.low, own.high, is_float)
    node = build.nodes[value.node]  # Only an input is free of rounding, which at a whole number changes the result.
    if is_integer and isinstance(node, net.Input | net.Index) and not any(net.sources(node)):
        return _truncated_inputs(build, value)
    if not is_float:
        raise Unsupported(f"its attribute `to` is {TensorProto.DataType.Name(to).lower()}")
    return build.multiply(value, number(1)) if to == TensorProto.FLOAT and build.has_doubles else value


def counted(build: Builder, total: Value, terms: Value) -> Value:
    """`total` is the `ReduceSum` of the integers `terms`."""
    own, count = _whole(terms), terms.size // total.size
    return _tagged(build, total, own.low * count, own.high * count)


RULES: dict[str, Callable[..., Value]] = {
    "ArgMax": _arg_max,
    "ArgMin": _arg_min,
    "Cast": _cast,
    "Equal": _equal,
    "OneHot": _one_hot,
}
TAKE_INTEGERS = ("Cast", "Equal", "OneHot", "ReduceSum")
