"""Eight float64 values as one SIMD value in numba.

These loops' vectors are too short for LLVM's loop vectoriser, which also will not keep a tile of a
matrix product in registers. LLVM maps these values to whatever vector unit the machine has.
Nothing here checks an index.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from propc.runtime.native import WIDTH

_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_FUSABLE = ("contract",)


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Lanes")


Lanes = Any
_LANES = LanesType()
_OPERANDS = ((_LANES, _LANES), (_LANES, types.float64), (types.float64, _LANES))
register_model(LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _splat(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)([0] * WIDTH))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    columns = cgutils.unpack_tuple(builder, array.shape)[1]
    return builder.gep(array.data, [builder.add(builder.mul(arguments[1], columns), arguments[2])])


def _is_matrix(kind: Any) -> bool:
    return isinstance(kind, types.Array) and (kind.dtype, kind.ndim, kind.layout) == (types.float64, 2, "C")


def _load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=8)

    return (_LANES(matrix, types.intp, types.intp), generate) if _is_matrix(matrix) else None


def _repeat(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _splat(builder, builder.load(_address(context, builder, signature, arguments)))

    return (_LANES(matrix, types.intp, types.intp), generate) if _is_matrix(matrix) else None


def _store(typing: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        builder.store(_splat(builder, arguments[3]), builder.bitcast(address, _VECTOR.as_pointer()), align=8)
        return context.get_dummy_value()

    return (types.none(matrix, types.intp, types.intp, _operand(value)), generate) if _is_matrix(matrix) else None


def _total(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, index = arguments[0], ir.VectorType(ir.IntType(32), WIDTH)
        for distance in (4, 2, 1):
            swapped = builder.shuffle_vector(vector, vector, index([lane ^ distance for lane in range(WIDTH)]))
            vector = builder.fadd(vector, swapped)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return types.float64(_LANES), generate


def _choose(typing: Any, test: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_positive = builder.fcmp_ordered(">", arguments[0], _VECTOR(None))
        return builder.select(is_positive, _splat(builder, arguments[1]), _splat(builder, arguments[2]))

    return _LANES(_LANES, _operand(first), _operand(second)), generate


def _operand(kind: Any) -> Any:
    return _LANES if kind == _LANES else types.float64


def _lanewise(emit: Callable[..., Any]) -> Any:
    """An intrinsic on two operands, each lanes or a scalar to repeat."""

    def define(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(builder, *(_splat(builder, argument) for argument in arguments))

        return _LANES(_operand(left), _operand(right)), generate

    return intrinsic(define)


def _operator(symbol: Callable[..., Any], instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*(_splat(builder, value) for value in arguments), flags=_FUSABLE)

    type_callable(symbol)(lambda context: lambda a, b: _LANES if (a, b) in _OPERANDS else None)
    for operands in _OPERANDS:
        lower_builtin(symbol, *operands)(generate)


load = intrinsic(_load)  # load(matrix, row, column): eight neighbours in a row.
repeat = intrinsic(_repeat)  # repeat(matrix, row, column): one entry in every lane.
store = intrinsic(_store)  # store(matrix, row, column, lanes or scalar)
total = intrinsic(_total)
# Both pass on a NaN in their second operand.
larger = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
smaller = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
choose = intrinsic(_choose)  # choose(a, b, c): b where a > 0, else c.
_operator(operator.add, "fadd")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul")
_operator(operator.truediv, "fdiv")
