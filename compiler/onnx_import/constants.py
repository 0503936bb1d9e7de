"""Folds the nodes that do not depend on the input. Each result is exact, or comes with a bound on its error."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from propc.compiler import enclosure
from propc.compiler.enclosure import Enclosure
from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.values import Known, Run, Unsupported, keyword_parameters
from propc.speclang.numbers import Array

# Given exact operands, these round nothing.
_SELECTIONS = frozenset(
    ["Abs", "Ceil", "Clip", "Constant", "ConstantOfShape", "EyeLike", "Floor", "Max", "MaxPool", "Min", "Neg"]
) | {"OneHot", "ReduceMax", "ReduceMin", "Relu", "Round", "Sign", "TopK"}
_COMPARISONS = frozenset(["Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
_DECISIONS = _COMPARISONS | {"ArgMax", "ArgMin", "Cast", "CastLike", "Equal", "IsInf", "IsNaN", "NonZero"}
_MONOTONE_STEPS = _COMPARISONS | {"Ceil", "Floor", "Round", "Sign"}


def folded(
    build: Builder, name: str, operands: Sequence[Known | None], attributes: Mapping[str, Any], run: Run
) -> list[Known] | None:
    """The results of the operator `name`, or None if there is no way to enclose them."""
    given = [operand for operand in operands if operand]
    results = run([operand.in_runtime if operand else None for operand in operands], attributes)
    is_inexact = any(operand.error for operand in given)
    if not is_inexact and all(_is_exact(name, given, result) for result in results):
        return list(map(Known, results))
    if name in _MONOTONE_STEPS or (name == "Cast" and results[0].dtype.kind in "iu"):
        return list(map(Known, same_at_both_ends(operands, attributes, run)))
    rule = _ENCLOSURES.get(name)
    if rule is None or results[0].dtype not in (np.float32, np.float64) or attributes.keys() - keyword_parameters(rule):
        return None
    found = rule(*(operand.enclosure if operand else None for operand in operands), **attributes)
    found.require_finite(results[0].dtype.type)
    if found.value.shape != results[0].shape or not (np.abs(results[0] - found.value) <= found.radius).all():
        raise Unsupported("ONNX Runtime's constant result is further from the real one than rounding explains")
    if not found.roundings:
        return [Known(results[0])]
    if results[0].dtype == np.float32:
        build.dtype = np.float32
    return [Known.of(found, as_run=results[0])]


def same_at_both_ends(operands: Sequence[Array | Known | None], attributes: Mapping[str, Any], run: Run) -> list[Array]:
    """The results of an operator that is a monotone step function of its constants, if no rounding can change them."""
    choices = [operand.ends if isinstance(operand, Known) else [operand] for operand in operands]
    first, *others = (run(corner, attributes) for corner in itertools.product(*choices))
    if not all(all(map(np.array_equal, first, other)) for other in others):
        raise Unsupported("its result depends on how a constant is rounded")
    return first


def _is_whole(array: Array) -> bool:
    return array.dtype.kind in "iub"


def _is_exact(name: str, operands: Sequence[Known], result: Array) -> bool:
    arrays = [operand.array for operand in operands]
    if name in _SELECTIONS or (_is_whole(result) and (name in _DECISIONS or all(map(_is_whole, arrays)))):
        return True
    return name in ("Cast", "CastLike") and np.array_equal(result.astype(arrays[0].dtype), arrays[0])


def _cast(value: Enclosure, _like: Enclosure | None = None, *, to: int = 0, saturate: int = 1) -> Enclosure:
    return value.rounded()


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
    return enclosure.sum_of_products(partial(np.sum, axis=0), stacked)


def _cumulative_sum(value: Enclosure, axis: Enclosure) -> Enclosure:
    return enclosure.sum_of_products(partial(np.cumsum, axis=int(axis.value.item())), value)


def _dequantize(values: Enclosure, scale: Enclosure, zero: Enclosure | None = None, *, axis: int = 1) -> Enclosure:
    def along_axis(array: Array) -> Array:
        rank = values.value.ndim
        return array.reshape(-1, *[1] * (rank - axis % rank - 1)) if array.size > 1 else array.reshape(())

    return (values - zero.moved(along_axis) if zero else values) * scale.moved(along_axis)


def _range(start: Enclosure, limit: Enclosure, step: Enclosure) -> Enclosure:
    count = max(0, int(np.ceil((limit.value - start.value) / step.value)))
    return enclosure.progression(start, step, count)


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
        listed = tuple(map(int, given_axes.value.ravel() if given_axes else axes))
        axis = listed if listed or noop_with_empty_axes else None
        return combine(value, partial(partial, axis=axis, keepdims=bool(keepdims)))

    return rule


def _total(value: Enclosure, along: _Along) -> Enclosure:
    return enclosure.sum_of_products(along(np.sum), value)


_ENCLOSURES: dict[str, Callable[..., Enclosure]] = {
    **{name.capitalize(): partial(enclosure.apply, name) for name in enclosure.FUNCTIONS},
    "Add": Enclosure.__add__,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": enclosure.clipped,
    "CumSum": _cumulative_sum,
    "DequantizeLinear": _dequantize,
    "Div": Enclosure.__truediv__,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": partial(enclosure.sum_of_products, np.matmul),
    "Max": partial(enclosure.extremum, np.maximum),
    "Min": partial(enclosure.extremum, np.minimum),
    "Mul": Enclosure.__mul__,
    "Neg": Enclosure.__neg__,
    "Pow": enclosure.power,
    "Range": _range,
    "ReduceL1": _reduction(lambda value, along: _total(enclosure.apply("abs", value), along)),
    "ReduceL2": _reduction(lambda value, along: enclosure.apply("sqrt", _total(value * value, along))),
    "ReduceMax": _reduction(lambda value, along: enclosure.selection(along(np.max), along(np.max), value)),
    "ReduceMean": _reduction(lambda value, along: enclosure.mean(along(np.sum), value)),
    "ReduceMin": _reduction(lambda value, along: enclosure.selection(along(np.min), along(np.max), value)),
    "ReduceSum": _reduction(_total),
    "ReduceSumSquare": _reduction(lambda value, along: _total(value * value, along)),
    "Sub": Enclosure.__sub__,
    "Sum": _sum,
}
