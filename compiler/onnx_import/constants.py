"""Folds the nodes that do not depend on the input. Each result is exact, or comes with a bound on its error."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from propc.compiler import enclosure
from propc.compiler.onnx_import import constant_rules
from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.values import Known, Run, Unsupported, keyword_parameters
from propc.speclang.numbers import Array

# Given exact operands, these round nothing.
_SELECTIONS = frozenset(
    {"Abs", "Clip", "Constant", "ConstantOfShape", "EyeLike", "IsInf", "IsNaN", "Max", "MaxPool", "Min", "Neg"}
    | {"NonZero", "OneHot", "ReduceMax", "ReduceMin", "Relu", "TopK", *constant_rules.STEPS}
)
_CASTS = ("Cast", "CastLike")
_INTERPOLATIONS = ("Resize", "Upsample")  # These compute in floats, even on integers.
# On other types, these still have float32 steps or constants, or have not been analysed.
_ONLY_FLOAT32 = ("Gelu", "LayerNormalization", "QuantizeLinear")
_UNEXPLAINED = "ONNX Runtime's constant result is further from the real one than rounding explains"


class NotFolded(Unsupported):
    """There is no enclosure for the node, though there may be a rule to bound it."""


def folded(
    build: Builder, name: str, operands: Sequence[Known | None], attributes: Mapping[str, Any], run: Run
) -> list[Known]:
    """The results of the operator `name`."""
    given = [operand for operand in operands if operand]
    results = run([operand.in_runtime if operand else None for operand in operands], attributes)
    is_inexact = any(operand.error for operand in given)
    if not is_inexact and all(_is_exact(name, given, result) for result in results):
        return list(map(Known, results))
    if name in _CASTS and _is_whole(results[0]):
        return [_decided(_as_whole(given[0], results[0].dtype), results[0])]
    if name in constant_rules.STEPS:
        _require_attributes(constant_rules.STEPS[name], attributes)
        step = constant_rules.STEPS[name](*(operand.enclosure for operand in given), **attributes)
        return [_decided(step, results[0])]
    return [_enclosed(build, name, operands, attributes, results)]


def _enclosed(
    build: Builder, name: str, operands: Sequence[Known | None], attributes: Mapping[str, Any], results: list[Array]
) -> Known:
    rule = constant_rules.enclosure_rule(name, build.opset)
    if rule is None:
        raise NotFolded("propc has no bound on its rounding error for constants")
    if len(results) > 1:
        raise NotFolded("it has more than one result")
    _require_attributes(rule, attributes)
    (result,) = results
    dtype = result.dtype
    if name in _ONLY_FLOAT32:
        types = [operand.in_runtime.dtype for operand in operands[:2] if operand]
        for other in filter(lambda own: own != np.float32, types):
            raise NotFolded(f"it computes its constant result in {other}")
    if name == "QuantizeLinear" and _is_whole(result):
        dtype = np.dtype(np.float32)
        attributes = {**attributes, "limits": np.iinfo(result.dtype)}
    elif name == "QuantizeLinear" or dtype not in (np.float32, np.float64):
        raise NotFolded(f"it rounds its constant result to {dtype}")
    if not result.size:
        return Known(result)
    found = rule(*(operand.enclosure if operand else None for operand in operands), **attributes)
    found.require_finite(dtype.type)
    if found.value.shape != result.shape or not (np.abs(result - found.value) <= found.radius).all():
        raise Unsupported(_UNEXPLAINED)
    if not found.roundings:
        return Known(result)
    if dtype == np.float32:
        build.dtype = np.float32
    return Known.of(found, as_run=result)


def _require_attributes(rule: Callable[..., Any], attributes: Mapping[str, Any]) -> None:
    for name in sorted(attributes.keys() - keyword_parameters(rule)):
        raise NotFolded(f"it has the attribute `{name}`")


def _decided(real: Array, as_run: Array) -> Known:
    if not np.array_equal(np.ravel(real), as_run.ravel()):
        raise Unsupported(_UNEXPLAINED)
    return Known(as_run)


def _as_whole(operand: Known, dtype: np.dtype[Any]) -> Array:
    """A cast that overflows is undefined, and not monotone, so the range is checked before the type is changed."""
    if dtype.kind == "b":
        return ~enclosure.are_equal(operand.enclosure, enclosure.Enclosure.of(0.0))
    whole = enclosure.decided(np.trunc, operand.enclosure)
    if not ((whole >= np.iinfo(dtype).min) & (whole < np.iinfo(dtype).max + 1.0)).all():
        raise Unsupported(f"its constant does not fit {dtype}")
    return whole


def _is_whole(array: Array) -> bool:
    return array.dtype.kind in "iub"


def _is_exact(name: str, operands: Sequence[Known], result: Array) -> bool:
    arrays = [operand.array for operand in operands]
    if name in _CASTS:
        if _is_whole(result):
            return arrays[0].dtype.kind != "f" or result.dtype.kind == "b"
        return np.array_equal(result.astype(arrays[0].dtype), arrays[0])
    is_integer_arithmetic = all(map(_is_whole, [*arrays, result])) and name not in _INTERPOLATIONS
    return name in _SELECTIONS or is_integer_arithmetic
