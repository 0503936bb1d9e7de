"""Rules for operators that reduce or normalise along axes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from propc.compiler.net import WeightError
from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.values import Known, Shape, Value, exact, number, numbered
from propc.speclang.numbers import Array

_OfLastAxis = Callable[[Builder, Value], Value]

_MOST_DIFFERENCES = 1 << 20  # Past this, a softmax is lowered as a runtime computes it.
_NUMERATOR_ROUNDINGS = 16  # For the exponential above a softmax's fraction bar, and the product with it.


def _in_rows(shape: Shape, axes: Sequence[int]) -> Array:
    """Element numbers, with a row for each set that differs only along `axes`."""
    moved = np.moveaxis(numbered(shape), axes, range(-len(axes), 0))
    return moved.reshape(-1, math.prod(shape[axis] for axis in axes))


def _reduction(reduce: _OfLastAxis) -> Callable[..., Value]:
    def rule(
        build: Builder,
        value: Value,
        given_axes: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        rank, listed = len(value.shape), exact(given_axes, "list of axes").ravel().tolist() if given_axes else axes
        along = sorted({axis % rank for axis in listed}) if listed or noop_with_empty_axes else list(range(rank))
        shape = tuple(1 if axis in along else n for axis, n in enumerate(value.shape) if keepdims or axis not in along)
        return build.reshaped(reduce(build, build.pick([value], _in_rows(value.shape, along))), shape)

    return rule


def _normalisation(normalise: _OfLastAxis) -> Callable[..., Value]:
    def rule(build: Builder, value: Value, *, axis: int | None = None) -> Value:
        rank = len(value.shape)
        if build.opset < 13:  # Until then, every later axis took part.
            along = list(range((1 if axis is None else axis) % rank, rank))
        else:
            along = [(-1 if axis is None else axis) % rank]
        rows = _in_rows(value.shape, along)
        return build.pick([normalise(build, build.pick([value], rows))], np.argsort(rows, None).reshape(value.shape))

    return rule


def _shifted_and_total(build: Builder, rows: Value) -> tuple[Value, Value, Value]:
    """The rows less their maxima, the exponentials of those, and each row's sum of them."""
    column = (rows.shape[0], 1)
    shifted = build.subtract(rows, build.reshaped(build.max_of_last_axis(rows), column))
    powers = build.function("exp", shifted)
    return shifted, powers, build.reshaped(build.sum_of_last_axis(powers), column)


def _softmax(build: Builder, rows: Value) -> Value:
    """As `1 / (1 + sum(exp(x[j] - x[i]) for j != i))`, in which no two terms are multiplied."""
    width = rows.shape[1]
    if width == 1 or rows.size * (width - 1) > _MOST_DIFFERENCES:
        _, powers, total = _shifted_and_total(build, rows)
        return build.divide(powers, total)
    others = (np.arange(width)[:, None] + np.arange(1, width)) % width
    rivals = build.rearranged(rows, lambda array: array[:, others])
    powers = build.function("exp", build.subtract(rivals, build.reshaped(rows, (*rows.shape, 1))))
    # A runtime rounds `x[j] - max`. Weighted by the softmax, those distances sum to at most `log(width)`,
    # and `max - x[i]` exceeds the distances that are rounded here by no more than that.
    roundings = _NUMERATOR_ROUNDINGS + 2 * math.ceil(math.log(width))
    ones = Known(np.ones((width - 1, 1)), None, WeightError(roundings))
    one = Known(np.ones(1), None, WeightError(roundings))
    return build.function("reciprocal", build.dense(powers, ones, bias=one))


def _log_softmax(build: Builder, rows: Value) -> Value:
    shifted, _, total = _shifted_and_total(build, rows)
    return build.subtract(shifted, build.function("log", total))


RULES: dict[str, Callable[..., Value]] = {
    "LogSoftmax": _normalisation(_log_softmax),
    "ReduceMax": _reduction(Builder.max_of_last_axis),
    "ReduceMean": _reduction(lambda build, rows: build.divide(build.sum_of_last_axis(rows), number(rows.shape[1]))),
    "ReduceMin": _reduction(lambda build, rows: build.negated(build.max_of_last_axis(build.negated(rows)))),
    "ReduceSum": _reduction(Builder.sum_of_last_axis),
    "Softmax": _normalisation(_softmax),
}
