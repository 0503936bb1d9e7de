"""Tensors of scalars with a unit: the numeric values of the `.prop` language."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from propc.speclang import piecewise
from propc.speclang.affine import Affine
from propc.speclang.errors import PropcError, Span
from propc.speclang.formula import And, Formula, Not
from propc.speclang.limits import MAX_TENSOR_AXES, MAX_UNROLLED
from propc.speclang.numbers import Array
from propc.speclang.piecewise import Scalar


@dataclass(frozen=True, slots=True, eq=False)
class Quantity:
    elements: Array
    unit: str | None = None
    is_index: bool = False  # For an index, `in [a, b]` is membership and not a range.

    @staticmethod
    def number(value: Fraction | int, is_index: bool = False) -> Quantity:
        return Quantity(tensor([Affine((), Fraction(value))], ()), is_index=is_index)

    @property
    def flat(self) -> list[Scalar]:
        return list(self.elements.flat)

    def rows(self, span: Span) -> list[Quantity]:
        if not self.elements.ndim:
            raise PropcError("expected a list or a tensor, and this is a single number", span)
        return [Quantity(self.elements[i, ...], self.unit, self.is_index) for i in range(len(self.elements))]

    def constants(self, span: Span) -> Array:
        values = [piecewise.constant_of(element) for element in self.flat]
        if any(value is None for value in values):
            raise PropcError("expected a constant, and this reads an input or an output", span)
        return tensor(values, self.elements.shape)

    def integer(self, span: Span) -> int:
        values = self.constants(span)
        if values.ndim or values.item().denominator != 1:
            raise PropcError("expected a whole number", span)
        return int(values.item())


def tensor(elements: Sequence[Any], shape: tuple[int, ...]) -> Array:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def common_unit(operands: Iterable[Quantity], span: Span) -> str | None:
    units = list(dict.fromkeys(operand.unit for operand in operands if operand.unit is not None))
    if len(units) > 1:
        hint = "`value(...)` drops a unit"
        raise PropcError(f'the units "{units[0]}" and "{units[1]}" do not match', span, hint)
    return units[0] if units else None


class TensorAlgebra:
    """Broadcasting arithmetic that counts its work, so that no text unrolls without limit."""

    def __init__(self) -> None:
        self._work = 0

    def charge(self, work: int, span: Span) -> None:
        self._work += work
        if self._work > MAX_UNROLLED:
            raise PropcError(f"the spec unrolls to more than {MAX_UNROLLED:,} terms", span)

    def elementwise(self, operation: Callable[..., Any], operands: Sequence[Quantity], span: Span) -> Array:
        shapes = [operand.elements.shape for operand in operands]
        if not any(shapes):
            return tensor([self._apply(operation, [operand.elements.item() for operand in operands], span)], ())
        try:
            shape = np.broadcast_shapes(*set(shapes))
        except ValueError:
            listed = " and ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise PropcError(f"the shapes {listed} do not broadcast", span) from None
        self.charge(math.prod(shape), span)
        columns = [np.broadcast_to(operand.elements, shape).flat for operand in operands]
        return tensor([self._apply(operation, row, span) for row in zip(*columns, strict=True)], shape)

    def _apply(self, operation: Callable[..., Any], scalars: Sequence[Scalar], span: Span) -> Any:
        self.charge(sum(map(piecewise.size, scalars)), span)
        return operation(*scalars)

    def stack(self, items: Sequence[Quantity], span: Span) -> Quantity:
        if len({item.elements.shape for item in items}) > 1:
            raise PropcError("the items of this list differ in shape", span)
        if items[0].elements.ndim >= MAX_TENSOR_AXES:
            raise PropcError(f"a tensor may have at most {MAX_TENSOR_AXES} axes", span)
        self.charge(len(items) * items[0].elements.size, span)
        elements = np.stack([item.elements for item in items])
        return Quantity(elements, common_unit(items, span), any(item.is_index for item in items))

    def add(self, terms: Sequence[Quantity], span: Span) -> Quantity:
        elements = self.elementwise(lambda *scalars: piecewise.total(scalars, span), terms, span)
        return Quantity(elements, common_unit(terms, span), any(term.is_index for term in terms))

    def negate(self, operand: Quantity, span: Span) -> Quantity:
        elements = self.elementwise(lambda scalar: piecewise.negate(scalar, span), [operand], span)
        return Quantity(elements, operand.unit, operand.is_index)

    def multiply(self, left: Quantity, right: Quantity, span: Span) -> Quantity:
        elements = self.elementwise(lambda a, b: piecewise.multiply(a, b, span), [left, right], span)
        return Quantity(elements, left.unit or right.unit, left.is_index or right.is_index)

    def divide(self, left: Quantity, right: Quantity, span: Span) -> Quantity:
        inverse = self.elementwise(lambda scalar: piecewise.reciprocal(scalar, span), [right], span)
        return Quantity(self.multiply(left, Quantity(inverse), span).elements, left.unit)

    def matmul(self, left: Quantity, right: Quantity, span: Span) -> Quantity:
        a, b = left.elements, right.elements
        if not (1 <= a.ndim <= 2 and 1 <= b.ndim <= 2 and a.shape[-1] == b.shape[0] > 0):
            raise PropcError(f"`@` cannot multiply the shapes {list(a.shape)} and {list(b.shape)}", span)
        columns = np.moveaxis(a, -1, 0).reshape(b.shape[:1] + a.shape[:-1] + (1,) * (b.ndim - 1))
        rows = b.reshape(b.shape[:1] + (1,) * (a.ndim - 1) + b.shape[1:])
        products = self.multiply(Quantity(columns, left.unit), Quantity(rows, right.unit), span)
        return self.add(products.rows(span), span)

    def extremum(self, largest: bool, options: Sequence[Quantity], span: Span) -> Quantity:
        if not options:
            raise PropcError(f"`{'max' if largest else 'min'}` of nothing has no value", span)
        elements = self.elementwise(lambda *row: piecewise.extremum(largest, row, span), options, span)
        return Quantity(elements, common_unit(options, span), any(option.is_index for option in options))

    def compare(self, left: Quantity, operator: str, right: Quantity, span: Span) -> Formula:
        """Holds when every element does; `a != b` is `not (a == b)`."""
        if operator == "!=":
            return Not(self.compare(left, "==", right, span), span)
        common_unit([left, right], span)
        terms = self.elementwise(lambda a, b: piecewise.compare(a, operator, b, span), [left, right], span)
        if not terms.size:
            raise PropcError("this compares an empty tensor, so it would hold whatever the model does", span)
        return And(tuple(terms.flat), span)
