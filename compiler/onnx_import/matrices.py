"""Rules for products of matrices."""

from collections.abc import Callable

import numpy as np

from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.values import Computed, Known, Unsupported, Value, number


def _swapped(build: Builder, value: Value) -> Value:
    return build.rearranged(value, lambda array: array.swapaxes(-1, -2))


def _matmul(build: Builder, left: Value, right: Value) -> Value:
    rows = left if left.shape[1:] else build.reshaped(left, (1, left.size))
    columns = right if right.shape[1:] else build.reshaped(right, (right.size, 1))
    stack = np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
    shape = (*stack, *left.shape[-2:-1], *(right.shape[-1:] if right.shape[1:] else ()))
    result: Value
    if isinstance(columns, Known) and set(columns.shape[:-2]) <= {1}:
        result = build.dense(rows, columns.shaped(columns.shape[-2:]))
    elif isinstance(rows, Known) and set(rows.shape[:-2]) <= {1}:
        result = _swapped(build, build.dense(_swapped(build, columns), rows.shaped(rows.shape[-2:]), transposed=True))
    else:
        rows = build.rearranged(rows, lambda array: array[..., :, None, :])
        columns = build.rearranged(columns, lambda array: array.swapaxes(-1, -2)[..., None, :, :])
        result = build.sum_of_last_axis(build.multiply(rows, columns))
    return build.reshaped(result, shape)


def _gemm(
    build: Builder,
    left: Value,
    right: Value,
    shift: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if isinstance(left, Known) and isinstance(right, Known):
        raise Unsupported("only its bias depends on the input")
    if not left.shape[1:]:  # ONNX Runtime reads a vector as one row.
        left = build.reshaped(left, (1, left.size))
    if transA:
        left = _swapped(build, left)
    result: Value
    if isinstance(left, Computed) and isinstance(right, Known):
        width = right.shape[0 if transB else 1]
        if isinstance(shift, Known) and alpha == beta == 1 and shift.shape in ((width,), (1, width)):
            return build.dense(left, right, bool(transB), shift.shaped((width,)))
        result = build.dense(left, right, bool(transB))
    else:
        result = _matmul(build, left, _swapped(build, right) if transB else right)
    if alpha != 1:
        result = build.multiply(result, number(alpha))
    if not shift or not beta:
        return result
    # A runtime may add the products to the shift one by one.
    shift = build.rounded(shift, left.shape[-1])
    return build.sum(result, shift if beta == 1 else build.multiply(shift, number(beta)))


RULES: dict[str, Callable[..., Value]] = {"Gemm": _gemm, "MatMul": _matmul}
