"""Tensors of scalars with a unit: the numeric values of the `.prop` language."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from propc.speclang import piecewise
from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT, Affine
from propc.speclang.errors import LimitError, PropcError, Span
from propc.speclang.formula import And, Bounds, Formula, Not
from propc.speclang.limits import MAX_TENSOR_AXES, MAX_UNROLLED
from propc.speclang.numbers import Array, Floats, Rationals, exact_texts, format_number
from propc.speclang.piecewise import Scalar

_FEW = 8


class Notation(Enum):
    """How a tensor was written, which tells a range from some values."""

    OTHER = auto()
    BRACKETS = auto()  # `[a, b]`
    TABLE = auto()  # `[[a, b], [c, d]]`, with every row written out
    POINTS = auto()  # `{a, b}`, `range(...)` or a list of labels
    DATA = auto()  # An array that `--data` binds


class Origin(NamedTuple):
    """The axis that a vector's elements were taken from, or a single element was."""

    labels: tuple[str, ...]
    size: int
    places: Sequence[int]  # Along that axis, for each element.

    @property
    def is_prefix(self) -> bool:
        """Whether each element has kept its index."""
        indices = range(len(self.places))
        return self.places == indices or list(self.places) == list(indices)

    def take(self, key: int | slice | list[int]) -> Origin:
        if isinstance(key, slice):
            return Origin(self.labels, self.size, self.places[key])
        return Origin(self.labels, self.size, [self.places[k] for k in (key if isinstance(key, list) else [key])])


@dataclass(frozen=True, slots=True, eq=False)
class Quantity:
    """Large tensors are mostly plain variables or plain numbers, and these stay in compact arrays."""

    array: Array
    unit: str | None = None
    is_index: bool = False  # For an index, `in [a, b]` is membership and not a range.
    holds: Literal["scalars", "variables", "numbers"] = "scalars"  # Numbers are ints, floats or decimal texts.
    notation: Notation = Notation.OTHER
    pair_loops: frozenset[Span] = frozenset()  # The loops over two numbers whose names it was computed from.
    label_axes: frozenset[tuple[str, ...]] = frozenset()  # For a label or a list of them, the labels of its axis.
    origin: Origin | None = None  # For a labelled tensor, or a part of any.

    @staticmethod
    def number(value: Fraction | int, is_index: bool = False) -> Quantity:
        return Quantity(tensor([Affine((), Fraction(value))], ()), is_index=is_index)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def flat(self) -> list[Scalar]:
        items = self.array.ravel().tolist()
        if self.holds == "variables":
            return list(map(Affine.variable, items))
        return [Affine((), Fraction(item)) for item in items] if self.holds == "numbers" else items

    @property
    def elements(self) -> Array:
        return self.array if self.holds == "scalars" else tensor(self.flat, self.shape)

    @property
    def is_whole(self) -> bool:
        return all((value := piecewise.constant_of(s)) is not None and value.denominator == 1 for s in self.flat)

    @property
    def reads_model(self) -> bool:
        """Whether it depends on an input or an output."""
        return self.holds != "numbers" and any(v < FIRST_DATUM for s in self.flat for v in piecewise.variables(s))

    @property
    def is_constant(self) -> bool:
        return self.holds == "numbers" or all(piecewise.constant_of(scalar) is not None for scalar in self.flat)

    @property
    def is_label(self) -> bool:
        return bool(self.label_axes) and not self.shape

    def with_array(self, array: Array, origin: Origin | None = None) -> Quantity:
        # A row of nested brackets is in brackets too, but a row of a set is no set.
        keeps_notation = array.ndim == self.array.ndim or self.notation in (Notation.BRACKETS, Notation.TABLE)
        notation = self.notation if keeps_notation else Notation.OTHER
        return Quantity(array, self.unit, self.is_index, self.holds, notation, self.pair_loops, self.label_axes, origin)

    def select(self, key: Sequence[int | slice | list[int]]) -> Quantity:
        """`self[key]`, for a key with at most one list."""
        array = self.array[(*key, ...)]
        origin = None
        if array.ndim == 1 or self.array.ndim == 1:
            axis = next((axis for axis, part in enumerate(key) if not isinstance(part, int)), self.array.ndim - 1)
            size = self.shape[axis]
            whole = self.origin or Origin((), size, range(size))
            origin = whole.take(key[axis]) if axis < len(key) else None
        return self.with_array(array, origin)

    def length(self, span: Span) -> int:
        if not self.shape:
            raise PropcError("expected a list or a tensor, and this is a single number", span)
        return self.shape[0]

    def rows(self, span: Span) -> Iterator[Quantity]:
        return (self.with_array(self.array[row, ...]) for row in range(self.length(span)))

    def numbers(self, span: Span) -> Array:
        """The values of a constant, as the array of a quantity that holds numbers."""
        if self.holds == "numbers":
            return self.array
        return tensor([format_number(value) for value in self._constants(span)], self.shape)

    def nearest(self, span: Span) -> Floats:
        """The values of a constant, as floats."""
        numbers = self.numbers(span)
        if numbers.dtype != object:
            return numbers.astype(np.float64)
        return Rationals.from_text(numbers.ravel().tolist()).nearest.reshape(numbers.shape)

    def integer(self, span: Span) -> int:
        if self.shape or (value := self._constants(span)[0]).denominator != 1:
            raise PropcError("expected a whole number", span)
        return int(value)

    def _constants(self, span: Span) -> list[Fraction]:
        scalars = self.flat
        values = [value for scalar in scalars if (value := piecewise.constant_of(scalar)) is not None]
        if len(values) < len(scalars):
            piecewise.demand_data(*scalars)
            raise PropcError("expected a constant, and this reads an input or an output", span)
        return values


def tensor(elements: Sequence[Any], shape: tuple[int, ...]) -> Array:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def common_unit(operands: Iterable[Quantity], span: Span) -> str | None:
    units = list(dict.fromkeys(operand.unit for operand in operands if operand.unit is not None))
    if len(units) > 1:
        hint = "`value(...)` drops a unit"
        raise PropcError(f'the units "{units[0]}" and "{units[1]}" do not match', span, hint)
    return units[0] if units else None


def _gives_index(operands: Sequence[Quantity]) -> bool:
    return any(o.is_index for o in operands) and all(o.is_index or (not o.shape and o.is_whole) for o in operands)


def _pair_loops(operands: Sequence[Quantity]) -> frozenset[Span]:
    return frozenset([loop for operand in operands for loop in operand.pair_loops])


def _computed(elements: Array, unit: str | None, is_index: bool, operands: Sequence[Quantity]) -> Quantity:
    """The result of arithmetic on `operands`. Shifting or scaling a list's items keeps its notation and origin."""
    widest = [operand for operand in operands if operand.array.ndim == elements.ndim]
    notations = {operand.notation for operand in widest if operand.shape}
    notation = notations.pop() if len(notations) == 1 else Notation.OTHER
    origin = _common_origin([operand for operand in widest if operand.shape == elements.shape])
    return Quantity(elements, unit, is_index, "scalars", notation, _pair_loops(operands), origin=origin)


def _common_origin(operands: Sequence[Quantity]) -> Origin | None:
    """Constants count only where nothing else has an origin, so `y[1:] * weights[:2]` is taken from `y`.

    Where origins differ, as in `y[1:] - y[:-1]`, it is one that has moved, since a label then has two readings.
    """
    known = [operand for operand in operands if operand.origin]
    if any(operand.origin != known[0].origin for operand in known):
        known = [operand for operand in known if not operand.is_constant] or known
    origins = _labelled_or_all([operand.origin for operand in known if operand.origin])
    if origins and all(origin == origins[0] for origin in origins):
        return origins[0]
    return next((origin for origin in origins if not origin.is_prefix), None)


def _labelled_or_all(origins: list[Origin]) -> list[Origin]:
    return [origin for origin in origins if origin.labels] or origins


def _stacked_origin(items: Sequence[Quantity]) -> Origin | None:
    """That of `[y[2], y[0]]`."""
    if any(item.shape for item in items):
        return None
    origins = _labelled_or_all([item.origin for item in items if item.origin])
    if len({(origin.labels, origin.size) for origin in origins}) != 1:
        return None
    places = [origin.places[0] for origin in origins] if len(origins) == len(items) else _places_among_others(items)
    if places is None or len(set(places)) < len(places):
        return None
    return origins[0]._replace(places=places)


def _places_among_others(items: Sequence[Quantity]) -> list[int] | None:
    """For `[0, y[a]]`, if a labelled element has moved. The other items get negative places, which no element has."""
    labelled = {index: item.origin.places[0] for index, item in enumerate(items) if item.origin and item.origin.labels}
    if all(index == place for index, place in labelled.items()):
        return None
    return [labelled.get(index, -1 - index) for index in range(len(items))]


class TensorAlgebra:
    """Broadcasting arithmetic that counts its work, so that no text unrolls without limit."""

    def __init__(self, allowance: int) -> None:
        self.work = 0
        self._limit = MAX_UNROLLED + allowance

    def charge(self, work: int, span: Span, foreseen: int = 0) -> None:
        self.work += work
        if self.work + foreseen > self._limit:
            hint = "a `for` on the property keeps a data set as one batch; index data before computing with it"
            raise LimitError(f"the spec unrolls to more than {MAX_UNROLLED:,} terms", span, hint)

    def _shape(self, operands: Sequence[Quantity], span: Span) -> tuple[int, ...]:
        shapes = list(dict.fromkeys(operand.shape for operand in operands))
        if len(shapes) == 1:
            return shapes[0]
        listed = " and ".join(str(list(shape)) for shape in shapes)
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise PropcError(f"the shapes {listed} do not broadcast", span) from None
        # As in `x[28, 28, 1] - image[28, 28]`, which would tie every pixel to many others without a word.
        is_stretched = math.prod(shape) > max(map(math.prod, shapes))
        if is_stretched and len({operand.reads_model for operand in operands}) > 1:
            hint = "give both the same shape, or `flatten(...)` both"
            raise PropcError(f"the shapes {listed} would both stretch, to {list(shape)}", span, hint)
        return shape

    def elementwise(self, operation: Callable[..., Any], operands: Sequence[Quantity], span: Span) -> Array:
        if not any(operand.array.ndim for operand in operands):
            return tensor([self._apply(operation, [operand.flat[0] for operand in operands], span)], ())
        shape = self._shape(operands, span)
        self.charge(0, span, foreseen=math.prod(shape) * len(operands))
        columns = [
            operand.flat if operand.shape == shape else np.broadcast_to(operand.elements, shape).flat
            for operand in operands
        ]
        return tensor([self._apply(operation, row, span) for row in zip(*columns, strict=True)], shape)

    def _apply(self, operation: Callable[..., Any], scalars: Sequence[Scalar], span: Span) -> Any:
        self.charge(sum(map(piecewise.size, scalars)), span)
        return operation(*scalars)

    def stack(self, items: Sequence[Quantity], span: Span) -> Quantity:
        if len({item.shape for item in items}) > 1:
            raise PropcError("the items of this list differ in shape", span)
        if len(items[0].shape) >= MAX_TENSOR_AXES:
            raise PropcError(f"a tensor may have at most {MAX_TENSOR_AXES} axes", span)
        self.charge(len(items) * items[0].array.size, span)
        alike = len({(item.holds, item.array.dtype) for item in items}) == 1
        array = np.stack([item.array if alike else item.elements for item in items])
        holds = items[0].holds if alike else "scalars"
        return Quantity(
            array,
            common_unit(items, span),
            _gives_index(items),
            holds,
            pair_loops=_pair_loops(items),
            label_axes=frozenset([labels for item in items for labels in item.label_axes]),
            origin=_stacked_origin(items),
        )

    def add(self, terms: Sequence[Quantity], span: Span) -> Quantity:
        elements = self.elementwise(lambda *scalars: piecewise.total(scalars, span), terms, span)
        return _computed(elements, common_unit(terms, span), _gives_index(terms), terms)

    def negate(self, operand: Quantity, span: Span) -> Quantity:
        elements = self.elementwise(lambda scalar: piecewise.negate(scalar, span), [operand], span)
        return _computed(elements, operand.unit, operand.is_index, [operand])

    def multiply(self, left: Quantity, right: Quantity, span: Span) -> Quantity:
        elements = self.elementwise(lambda a, b: piecewise.multiply(a, b, span), [left, right], span)
        return _computed(elements, left.unit or right.unit, _gives_index([left, right]), [left, right])

    def divide(self, left: Quantity, right: Quantity, span: Span) -> Quantity:
        inverse = self.elementwise(lambda scalar: piecewise.reciprocal(scalar, span), [right], span)
        return _computed(self.multiply(left, Quantity(inverse), span).elements, left.unit, False, [left, right])

    def matmul(self, left: Quantity, right: Quantity, span: Span) -> Quantity:
        a, b = left.array, right.array
        if not (1 <= a.ndim <= 2 and 1 <= b.ndim <= 2 and a.shape[-1] == b.shape[0] > 0):
            raise PropcError(f"`@` cannot multiply the shapes {list(a.shape)} and {list(b.shape)}", span)
        columns = np.moveaxis(a, -1, 0).reshape(b.shape[:1] + a.shape[:-1] + (1,) * (b.ndim - 1))
        rows = b.reshape(b.shape[:1] + (1,) * (a.ndim - 1) + b.shape[1:])
        columns, rows = np.broadcast_arrays(columns, rows)
        products = self.multiply(left.with_array(columns), right.with_array(rows), span)
        return self.add(list(products.rows(span)), span)

    def extremum(self, largest: bool, options: Sequence[Quantity], span: Span) -> Quantity:
        if not options:
            raise PropcError(f"`{'max' if largest else 'min'}` of nothing has no value", span)
        elements = self.elementwise(lambda *row: piecewise.extremum(largest, row, span), options, span)
        return _computed(elements, common_unit(options, span), _gives_index(options), options)

    def compare(self, left: Quantity, operator: str, right: Quantity, span: Span) -> Formula:
        """Holds when every element does; `a != b` is `not (a == b)`."""
        if operator == "!=":
            return Not(self.compare(left, "==", right, span), span)
        common_unit([left, right], span)
        shape = self._shape([left, right], span)
        if not math.prod(shape):
            raise PropcError("this compares an empty tensor, so it would hold whatever the model does", span)
        if math.prod(shape) > _FEW and operator != "==":
            for variables, limits, is_upper in ((left, right, operator[0] == "<"), (right, left, operator[0] == ">")):
                is_constant = limits.holds == "numbers" or (not limits.shape and not piecewise.variables(*limits.flat))
                if variables.holds == "variables" and variables.array.max() < FIRST_OUTPUT and is_constant:
                    self.charge(math.prod(shape) // _FEW, span)
                    return bounds(variables.array, is_upper, len(operator) == 1, limits.numbers(span), span)
        terms = self.elementwise(lambda a, b: piecewise.compare(a, operator, b, span), [left, right], span)
        return And(tuple(terms.flat), span)


def bounds(variables: Array, is_upper: bool, strict: bool, limits: Array, span: Span) -> Bounds:
    """Each input in `variables` against the number that broadcasts to it."""
    values = Rationals.from_text(exact_texts(limits.ravel()))
    variables, places = np.broadcast_arrays(variables, np.arange(limits.size).reshape(limits.shape))
    sides, stricts = np.full(variables.size, is_upper), np.full(variables.size, strict)
    return Bounds(variables.flatten(), sides, stricts, values[places.ravel()], span)
