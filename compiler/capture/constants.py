"""Folds a module's weights for a proof. Each is exact, or comes as its real value with a bound on its error."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from propc.compiler import enclosure
from propc.compiler.capture.constant_rules import COMPARISONS, RULES
from propc.compiler.capture.operators import (
    INDEX_ARGUMENTS,
    MOVES,
    by_name,
    leaves,
    name_of,
    replaced,
    unhonoured_argument,
)
from propc.compiler.capture.weights import Derived, Literal, Lowered, Moved, Stored, Weight, in_order
from propc.compiler.enclosure import Enclosure, NoEnclosure
from propc.speclang.numbers import Array, Floats

_FLOATS = (torch.float32, torch.float64)
_FILLS = frozenset({"full", "full_like", "new_full", "scalar_tensor"})
# Given exact operands, these round nothing and leave nothing to chance.
_SELECTIONS = frozenset(
    {"abs", "all", "amax", "amin", "any", "clamp", "clamp_max", "clamp_min", "count_nonzero", "hardtanh", "isinf"}
    | {"isnan", "logical_and", "logical_not", "logical_or", "masked_select", "max", "maximum", "min", "minimum"}
    | {"neg", "nonzero", "relu", "eye", "new_ones", "new_zeros", "ones", "ones_like", "zero", "zeros", "zeros_like"}
)
_SORTS = frozenset({"kthvalue", "median", "sort", "topk"})  # Their indices are arbitrary among equal values.
_PLACEMENT = ("device", "layout", "memory_format", "non_blocking", "pin_memory")  # These change no value.
_ORDERS = ("ord", "p")  # These numbers choose a norm, and are not computed with.


@dataclass(frozen=True, slots=True)
class Folded:
    """`inexact` is None if `as_run`, which is what torch computes, is the real value."""

    as_run: Tensor
    inexact: Enclosure | None = None

    @property
    def value(self) -> Floats:
        return self.inexact.value if self.inexact else _array(self.as_run)

    @property
    def enclosure(self) -> Enclosure:
        return self.inexact or Enclosure.of(self.value)

    def converted(self, dtype: torch.dtype) -> Folded:
        """Allowing for the rounding that a conversion to that type of float brings."""
        source = self.as_run.dtype
        if source == dtype or (source.is_floating_point and source.itemsize < dtype.itemsize):
            return self
        as_run = self.as_run.to(dtype)
        is_kept = (as_run.to(source) == self.as_run) | self.as_run.isnan()
        if not self.inexact and is_kept.all():
            return Folded(as_run)
        return Folded(as_run, self.enclosure.rounded())


class Constants:
    """Folds the `weights`. `NoEnclosure` names the operation that has no enclosure, and its place."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self._folded: dict[Weight, Folded] = {}
        self._ordered = in_order(weights)
        self.rounds_in_float32 = False
        # What the module computes comes first, since it may settle the type in which the rest is rounded.
        for weight in self._ordered:
            if isinstance(weight, Stored):
                self._folded[weight] = Folded(getattr(weight.owner, weight.name).detach())
            elif isinstance(weight, Literal):
                self._folded[weight] = Folded(weight.tensor)
            elif isinstance(weight, Derived):
                self._folded[weight] = self._derived(weight)

    def is_exact(self, weight: Weight) -> bool:
        return self._folded[weight].inexact is None

    def in_type(self, weights: Mapping[str, Weight], dtype: torch.dtype) -> dict[str, Folded]:
        """The weights of nodes that compute in `dtype`."""
        for weight in self._ordered:
            if isinstance(weight, Moved):
                self._folded[weight] = _moved(self._folded[weight.operands[0]], weight.move)
            elif isinstance(weight, Lowered):
                self._folded[weight] = _lowered(weight, [self._folded[o].converted(dtype) for o in weight.operands])
        return {name: self._folded[weight].converted(dtype) for name, weight in weights.items()}

    def _derived(self, weight: Derived) -> Folded:
        try:
            as_run = weight.compute(lambda operand: self._folded[operand].as_run)
            found = self._enclosure(weight, as_run)
            if found is None:
                return Folded(as_run)
            found = found.moved(lambda array: array.reshape(as_run.shape))
            if found.roundings:
                _require_within_range(found, as_run.dtype)
                self.rounds_in_float32 |= as_run.dtype == torch.float32
            if not (np.abs(_array(as_run) - found.value) <= found.radius).all():
                raise NoEnclosure("torch's result is further from the real one than rounding explains")
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            reason = error if isinstance(error, NoEnclosure) else "there is no enclosure for these arguments"
            place = f" in {weight.call.place}" if weight.call.place else ""
            raise NoEnclosure(f"`{name_of(weight.call.operator)}`{place}: {reason}") from error
        return Folded(as_run, found if found.roundings else None)

    def _enclosure(self, weight: Derived, as_run: Tensor) -> Enclosure | None:
        """None if the result is exact."""
        call = weight.call
        name = name_of(call.operator)
        if call.short_format:
            raise NoEnclosure(f"torch's settings let it run in {call.short_format}")
        named = replaced(by_name(call.operator, call.args, call.kwargs), Weight, self._folded.__getitem__)
        named = {key: value for key, value in named.items() if key not in _PLACEMENT and key != "dtype"}
        if any(tensor.is_complex() for tensor in (as_run, *(o.as_run for o in leaves(named, Folded)))):
            raise NoEnclosure("it computes with complex numbers")
        if call.is_view:
            source = self._folded[weight.operands[0]].inexact
            return source and source.moved(_on_arrays(lambda tensor: weight.compute(lambda _: tensor)))
        if not as_run.numel() and not any(o.as_run.numel() for o in leaves(named, Folded)):
            return None
        if _is_integer_arithmetic(name, named, as_run):
            return None
        named = _converted_operands(call.operator, named, as_run.dtype)
        is_exact = not any(operand.inexact for operand in leaves(named, Folded))
        if is_exact and (name in _SELECTIONS or (name in _SORTS and _is_unique(named["self"], weight.result))):
            return None
        if name in _FILLS:
            fill: Folded = named["s" if name == "scalar_tensor" else "fill_value"]
            return _cast(fill, as_run)
        if name in ("_to_copy", "copy", "fill"):
            return _cast(named[{"_to_copy": "self", "copy": "src", "fill": "value"}[name]], as_run)
        is_scatter = call.operator in (torch.ops.aten.scatter.value, torch.ops.aten.scatter_.value)
        if (name in MOVES or is_scatter) and not named.get("accumulate"):
            return None if is_exact else _enclosed_move(weight, named)
        if name in ("max", "min") and weight.result == 1:
            name = f"arg{name}"
        elif name not in RULES or weight.result:
            raise NoEnclosure("the rounding error of this operation has no bound")
        if argument := unhonoured_argument(RULES[name], named):
            raise NoEnclosure(f"there is no enclosure for its argument `{argument}`")
        return RULES[name](**replaced(named, Folded, lambda operand: operand.enclosure))


def _array(tensor: Tensor) -> Floats:
    return np.asarray(tensor.detach().to("cpu", torch.float64, copy=True).numpy())


def _on_arrays(move: Callable[[Tensor], Tensor]) -> Callable[[Array], Array]:
    return lambda array: move(torch.from_numpy(np.array(array, order="C"))).numpy()


def _require_within_range(found: Enclosure, dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise NoEnclosure(f"it rounds to {dtype}")
    found.require_finite(np.float32 if dtype == torch.float32 else np.float64)


def _moved(source: Folded, move: Callable[[Tensor], Tensor]) -> Folded:
    return Folded(move(source.as_run), source.inexact and source.inexact.moved(_on_arrays(move)))


def _lowered(weight: Lowered, operands: list[Folded]) -> Folded:
    try:
        found = weight.enclose(*(operand.enclosure for operand in operands))
        _require_within_range(found, operands[0].as_run.dtype)
    except NoEnclosure as error:
        raise NoEnclosure(f"`{weight.name}`: {error}") from error
    return Folded(torch.tensor(found.value).to(operands[0].as_run.dtype), found if found.roundings else None)


def _is_integer_arithmetic(name: str, named: Mapping[str, Any], result: Tensor) -> bool:
    tensors = [result, *(operand.as_run for operand in leaves(named, Folded))]
    has_floats = any(tensor.is_floating_point() for tensor in tensors) or any(True for _ in leaves(named, float))
    may_be_arbitrary = "::" in name or name in _SORTS or name.startswith(("scatter", "index_copy", "put"))
    return not has_floats and not may_be_arbitrary


def _is_unique(operand: Folded, result: int) -> bool:
    """Whether that result of a sort is the same however it breaks ties."""
    return result == 0 or len(operand.as_run.unique()) == operand.as_run.numel()


def _converted_operands(operator: Any, named: Mapping[str, Any], result_type: torch.dtype) -> dict[str, Any]:
    """With each Python number as a `Folded`, and each operand rounded as torch does before it computes."""
    operands = dict(named)
    for argument in operator._schema.arguments:
        is_computed_with = any(kind in str(argument.type) for kind in ("Tensor", "number"))
        if is_computed_with and argument.name not in _ORDERS and isinstance(named.get(argument.name), int | float):
            number = named[argument.name]
            operands[argument.name] = Folded(
                torch.tensor(number, dtype=torch.float64 if type(number) is float else None)
            )
    dtype = result_type
    if name_of(operator) in COMPARISONS:
        dtype = torch.result_type(*replaced((named["self"], named["other"]), Folded, lambda operand: operand.as_run))
    if not dtype.is_floating_point:
        return operands

    def converted(operand: Folded) -> Folded:
        result = operand.converted(dtype)
        if result.inexact:
            _require_within_range(result.inexact, dtype)
        return result

    return {
        key: value if key in INDEX_ARGUMENTS else replaced(value, Folded, converted) for key, value in operands.items()
    }


def _cast(source: Folded, result: Tensor) -> Enclosure | None:
    """`source` is broadcast, and is in the result's type already if that is a float's."""
    if result.is_floating_point():
        found = source.inexact
    elif result.dtype == torch.bool:
        found = RULES["ne"](source.enclosure, Enclosure.of(0.0))
    else:
        found = RULES["trunc"](source.enclosure)
    return found and found.moved(lambda array: np.broadcast_to(array, result.shape))


def _enclosed_move(weight: Derived, named: Mapping[str, Any]) -> Enclosure:
    """The move is run once on the real values and once on the magnitudes."""
    data = {key: value for key, value in named.items() if key not in INDEX_ARGUMENTS}
    indices = {key: replaced(named[key], Folded, lambda index: index.as_run.cpu()) for key in named.keys() - data}
    operands: list[Folded] = list(leaves(data, Folded))
    numbers = {argument.name for argument in weight.call.operator._schema.arguments if str(argument.type) == "number"}

    def move(*arrays: Array) -> Array:
        tensors = (torch.from_numpy(np.array(array, order="C")) for array in arrays)
        arguments = replaced(data, Folded, lambda _: next(tensors))
        arguments |= {key: arguments[key].item() for key in numbers & arguments.keys()}
        moved: Array = weight.call.operator(**arguments, **indices).numpy()
        return moved

    return enclosure.joined(move, [operand.enclosure for operand in operands])
