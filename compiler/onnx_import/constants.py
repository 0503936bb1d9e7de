"""Folds nodes that do not depend on the input, and says how far each result may be from the real one."""

from collections.abc import Callable, Sequence

import numpy as np

from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.values import LARGEST_WHOLE, Known
from propc.speclang.numbers import Array, Floats

# Given exact operands, these round nothing.
_SELECTIONS = frozenset(
    ["Abs", "Ceil", "Clip", "Constant", "ConstantOfShape", "EyeLike", "Floor", "Max", "MaxPool", "Min", "Neg"]
) | {"OneHot", "ReduceMax", "ReduceMin", "Relu", "Round", "Sign", "TopK"}
_DECISIONS = frozenset(
    ["ArgMax", "ArgMin", "Cast", "CastLike", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less"]
) | {"LessOrEqual", "NonZero"}
_ARITHMETIC: dict[str, Callable[..., Floats]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Neg": np.negative,
    "Abs": np.abs,
    "Cast": np.positive,
}


def folded(build: Builder, operator: str, operands: Sequence[Known], result: Array, name: str) -> Known:
    """`result` is what ONNX Runtime made of the operands."""
    is_exact = not any(operand.roundings for operand in operands) and _is_exact(operator, operands, result)
    if is_exact or _is_sum_of_zeros(operator, operands, result):
        return Known(result, name)
    if bounded := _with_relative_error(operator, operands, result):
        if result.dtype == np.float32:
            build.dtype = np.float32
        return bounded
    build.assumed.add(operator)
    return Known(result, name)


def _is_sum_of_zeros(operator: str, operands: Sequence[Known], result: Array) -> bool:
    factors = operands if operator == "MatMul" else operands[:1] if operator == "ReduceSum" else ()
    return any(not factor.array.any() for factor in factors) and not result.any()


def _is_whole(array: Array) -> bool:
    return array.dtype.kind in "iub"


def _is_exact(operator: str, operands: Sequence[Known], result: Array) -> bool:
    arrays = [operand.array for operand in operands]
    if operator in _SELECTIONS or (_is_whole(result) and (operator in _DECISIONS or all(map(_is_whole, arrays)))):
        return True
    if operator in ("Cast", "CastLike"):
        return np.array_equal(result.astype(arrays[0].dtype), arrays[0])
    # The tests below need float64 to hold any product of two operands.
    if not all(a.dtype.kind in "fiu" and np.array_equal(a.astype(np.float32), a) for a in [*arrays, result]):
        return False
    found, *given = (array.astype(np.float64) for array in [result, *arrays])
    match operator, given:
        case "Add" | "Sub", [left, right]:
            right = right if operator == "Add" else -right
            return bool(((found - left == right) & (found - right == left)).all())
        case "Mul", [left, right]:
            return bool((found == left * right).all())
        case "Div", [left, right]:
            return bool((found * right == left).all())
        case "Reciprocal", [operand]:
            return bool((found * operand == 1).all())
        case "Sqrt", [operand]:
            return bool((found * found == operand).all())
        case "Pow", [base, exponent]:
            return bool(((exponent == 2) & (found == base * base)).all())
        case "Range", _:
            return all(((a == np.floor(a)) & (np.abs(a) < LARGEST_WHOLE / 4)).all() for a in given)
    return False


def _with_relative_error(operator: str, operands: Sequence[Known], result: Array) -> Known | None:
    if operator not in _ARITHMETIC or result.dtype not in (np.float32, np.float64):
        return None
    inherited = sum(operand.roundings for operand in operands)
    if any(operand.array.dtype.kind not in "fiu" for operand in operands) or (inherited and operator in ("Add", "Sub")):
        return None  # A sum may cancel.
    given = [operand.array.astype(np.float64) for operand in operands]
    precise = np.asarray(_ARITHMETIC[operator](*given))
    # Rounding is relative only between underflow and overflow.
    is_zero = (precise == 0) & (result == 0)
    if operator not in ("Add", "Sub"):
        is_zero &= (given[0] == 0) | (given[-1] == 0)
    if not (is_zero | (np.isfinite(result) & (np.abs(result) > np.finfo(result.dtype).tiny))).all():
        return None
    return Known(precise, None, inherited + 1, result)
