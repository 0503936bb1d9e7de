"""What `e in ...` means: one of some items, or a closed range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from propc.speclang.affine import Affine
from propc.speclang.ambiguity import two_readings
from propc.speclang.ambiguity.conditions import Side
from propc.speclang.errors import PropcError, Span
from propc.speclang.evaluation import holds
from propc.speclang.formula import And, Formula, Not, Or
from propc.speclang.numbers import format_number
from propc.speclang.parsing import Node
from propc.speclang.scopes import Scope, Value
from propc.speclang.tensors import Notation, Quantity

if TYPE_CHECKING:
    from propc.speclang.expressions import Evaluator


def membership(evaluator: Evaluator, parts: list[Any], scope: Scope, span: Span) -> Formula:
    subject, negated, container = parts
    left = evaluator.value(subject, scope)
    if container.data in ("list", "set"):  # The items stay apart, since the ends of a range may differ in shape.
        items = [evaluator.quantity(item, scope) for item in container.children]
        are_points = container.data == "set" or all(item.is_label for item in items)
    else:
        whole = evaluator.quantity(container, scope)
        items, are_points = list(whole.rows(span)), whole.notation is Notation.POINTS
        evaluator.loops.note_terms(evaluator.span(container), len(items))
    is_range = len(items) == 2 and container.data != "call" and not are_points
    if not isinstance(left, Quantity):
        formula = _one_of(evaluator, left, items, span)
    elif container.data == "set":
        formula = _in_set(evaluator, left, items, span)
    elif left.shape or left.reads_model:
        if not is_range:
            raise _not_a_range(evaluator.span(container))
        _check_ends(evaluator, left.shape, items, container)
        formula = _between(evaluator, left, items, span)
    elif is_range:
        formula = _constant_in_pair(evaluator, left, items, container, span)
    else:
        formula = _one_of(evaluator, left, items, span)
    if negated:
        formula = Not(formula, span)
    if isinstance(left, Quantity) and (left.shape or left.reads_model):
        if container.data in ("list", "set"):
            sides = [Side(node, (item,)) for node, item in zip(container.children, items, strict=True)]
        else:
            sides = [Side(container, tuple(items))]
        evaluator.conditions.note_test(formula, [Side(subject, (left,)), *sides], span, is_equality=not is_range)
        if negated:
            evaluator.conditions.note_negated_test(formula, scope)
    return formula


def _not_a_range(span: Span) -> PropcError:
    return two_readings(
        "for a real value, `in` takes a range `[low, high]`",
        span,
        "for every value between two numbers, write `e in [low, high]` or `low <= e <= high`",
        "for some values alone, write `e in {a, b}`",
    )


def _one_of(evaluator: Evaluator, left: Value, items: Sequence[Quantity], span: Span) -> Formula:
    return Or(tuple(evaluator.compare(left, "==", item, span) for item in items), span)


def _between(evaluator: Evaluator, left: Quantity, ends: Sequence[Quantity], span: Span) -> Formula:
    low, high = ends
    return And((evaluator.compare(left, ">=", low, span), evaluator.compare(left, "<=", high, span)), span)


def _in_set(evaluator: Evaluator, left: Quantity, items: Sequence[Quantity], span: Span) -> Formula:
    """Single numbers apply to each element, as the ends of a range do. Tensors are whole points."""
    if not left.array.size or len({bool(item.shape) for item in items}) > 1:
        raise PropcError("`in {...}` needs a value, and items that are all single numbers or all tensors", span)
    if items[0].shape:
        return _one_of(evaluator, left, items, span)
    elements = left.with_array(left.array.reshape(-1)).rows(span)
    return And(tuple(_one_of(evaluator, element, items, span) for element in elements), span)


def _constant_in_pair(
    evaluator: Evaluator, left: Quantity, items: Sequence[Quantity], container: Node, span: Span
) -> Formula:
    """`e in [a, b]` for an index, which is membership, or for a parameter or a datum, which may be either."""
    hint = "write `low <= e <= high` for a range, or `e in {a, b}` for a list"
    if any(item.reads_model for item in items):
        if left.is_index:
            raise PropcError("an index may lie between these two values, or equal one of them", span, hint)
        return _between(evaluator, left, items, span)
    listed, between = _one_of(evaluator, left, items, span), _between(evaluator, left, items, span)
    has_indices = left.is_index or all(item.is_index for item in items)
    are_whole = all(quantity.is_whole for quantity in (left, *items))
    if has_indices and are_whole:
        return listed
    if not has_indices and not are_whole:
        _check_ends(evaluator, (), items, container)
        return between
    is_between = holds(between, [], [])
    if is_between != holds(listed, [], []):
        value = format_number(Fraction(left.numbers(span).item()))
        problem = "is in this range, but not in this list" if is_between else "is in this list, but not in this range"
        raise PropcError(f"{value} {problem}", span, hint)
    return between


def _check_ends(evaluator: Evaluator, shape: tuple[int, ...], ends: Sequence[Quantity], container: Node) -> None:
    """Refuse `[low, high]` for a value of `shape` if it is unlikely to mean the points from `low` to `high`."""
    span = evaluator.span(container)
    low, high = ends
    if min(low.array.size, high.array.size) > math.prod(shape) > 0:
        raise two_readings(
            "the ends of this range have more elements than the value",
            span,
            "for one range, give each end the value's shape",
            "for a union, write `e in [a, b] or e in [c, d]`",
        )
    check_pairs(evaluator, ends, container)
    if _is_reversed(evaluator, low, high, span):
        hint = "put the lower end first; if the range is meant to be empty at times, write `low <= e <= high`"
        raise PropcError("this range is empty, since its first end is above its second", span, hint)


def check_pairs(evaluator: Evaluator, ends: Sequence[Quantity], container: Node) -> None:
    """For two elements, `[[0, 1], [0, 10]]` may be the lower and the upper corner, or a range for each."""
    is_table = container.data not in ("list", "limits") or all(end.data == "list" for end in container.children)
    if not is_table or any(end.shape != (2,) or end.reads_model for end in ends):
        return
    span = evaluator.span(container)
    if all(end.is_constant for end in ends):
        (a, b), (c, d) = (end.nearest(span) for end in ends)
        could_be_ranges = a <= b and c <= d and (a < b or c < d)
        if b == c or not could_be_ranges:
            return
    raise two_readings(
        "these two pairs may be the lower and the upper ends, or a range for each element",
        span,
        "for the ends, name them: `let low = [a, b]`, `let high = [c, d]` and `in [low, high]`",
        "for the ranges, regroup them: `let low = [a, c]`, `let high = [b, d]` and `in [low, high]`",
    )


def _is_reversed(evaluator: Evaluator, low: Quantity, high: Quantity, span: Span) -> bool:
    """Whether `low` is above `high` for some element, whatever the inputs and outputs are."""
    try:
        np.broadcast_shapes(low.shape, high.shape)
    except ValueError:
        return False  # The comparison reports it.
    if low.is_constant and high.is_constant:
        return bool((low.nearest(span) > high.nearest(span)).any())
    for low_end, high_end in np.broadcast(low.elements, high.elements):
        if isinstance(low_end, Affine) and isinstance(high_end, Affine):
            width = high_end - low_end
            if not width.terms and width.constant < 0:
                return True
            is_data = width.reads_data and not width.split_data()[0].terms
            if is_data and evaluator.members and evaluator.members.is_ever_negative(width):
                return True
    return False
