"""The built-in functions of `.prop`."""

import math
from dataclasses import replace

import numpy as np

from propc.speclang.errors import PropcError, Span
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.scopes import Choice, Value
from propc.speclang.tensors import Notation, Quantity, TensorAlgebra

ARGUMENT_COUNTS = {
    **dict.fromkeys(["abs", "argmax", "argmin", "flatten", "len", "sum", "value"], (1, 1)),
    **dict.fromkeys(["max", "min"], (1, math.inf)),
    "range": (1, 3),
}


def builtin(algebra: TensorAlgebra, name: str, operands: list[Quantity], is_generator: bool, span: Span) -> Value:
    first = operands[0]
    match name:
        case "abs":
            return algebra.extremum(True, [first, algebra.negate(first, span)], span)
        case "argmax" | "argmin":
            if not first.array.size:
                raise PropcError(f"`{name}` of nothing has no value", span)
            return Choice(first, name == "argmax")
        case "flatten":
            return first.with_array(first.array.reshape(-1), first.origin)
        case "len":
            return Quantity.number(first.length(span), is_index=True)
        case "range":
            return _range(algebra, [operand.integer(span) for operand in operands], span)
        case "value":
            return replace(first, unit=None)
    if len(operands) == 1:
        algebra.charge(first.array.size, span)
        operands = list((first if is_generator else first.with_array(first.array.reshape(-1))).rows(span))
    if name == "sum":
        return algebra.add([Quantity.number(0), *operands], span)
    return algebra.extremum(name == "max", operands, span)


def _range(algebra: TensorAlgebra, arguments: list[int], span: Span) -> Quantity:
    if arguments[2:] == [0]:
        raise PropcError("the step of a range cannot be zero", span)
    numbers = range(*arguments)
    if max(map(abs, arguments)) > MAX_TENSOR_SIZE:
        raise PropcError(f"a range may reach {MAX_TENSOR_SIZE:,} at the most", span)
    algebra.charge(len(numbers) // 64, span)
    array = np.arange(numbers.start, numbers.stop, numbers.step)
    return Quantity(array, is_index=True, holds="numbers", notation=Notation.POINTS)
