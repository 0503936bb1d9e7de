"""Scalar arithmetic for both front ends: affine forms, their minima and maxima, and comparisons."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from propc.speclang.affine import FIRST_DATUM, Affine
from propc.speclang.errors import PropcError, Span
from propc.speclang.family import DataNeeded
from propc.speclang.formula import And, Atom, Formula, Not, Or
from propc.speclang.limits import MAX_NESTING
from propc.speclang.numbers import checked

MAX_PIECES = 1 << 16


@dataclass(frozen=True, slots=True, eq=False)
class Extremum:
    """The largest or smallest of `options`."""

    largest: bool
    options: tuple[Scalar, ...]
    pieces: int
    depth: int


Scalar = Affine | Extremum


def pieces(value: Scalar) -> int:
    return 1 if isinstance(value, Affine) else value.pieces


def size(value: Scalar) -> int:
    """How many numbers `value` holds, as a measure of the work that it causes."""
    return max(1, len(value.terms)) if isinstance(value, Affine) else sum(map(size, value.options))


def constant_of(value: Scalar) -> Fraction | None:
    return value.constant if isinstance(value, Affine) and not value.terms else None


def variables(value: Scalar) -> set[int]:
    if isinstance(value, Affine):
        return {variable for variable, _ in value.terms}
    return set().union(*map(variables, value.options))


def demand_data(*values: Scalar) -> None:
    """If `values` read a family's data and nothing else, ask for the members to be told apart by it."""
    read = set().union(*map(variables, values))
    if read and min(read) >= FIRST_DATUM:
        raise DataNeeded(read)


def extremum(largest: bool, options: Sequence[Scalar], span: Span) -> Scalar:
    constants = [constant for option in options if (constant := constant_of(option)) is not None]
    if len(constants) == len(options):
        return Affine((), max(constants) if largest else min(constants))
    if len(options) == 1:
        return options[0]
    depth = 1 + max((option.depth for option in options if isinstance(option, Extremum)), default=0)
    if depth > MAX_NESTING:
        raise PropcError(f"`min`, `max` and `abs` nest deeper than the limit of {MAX_NESTING}", span)
    count = sum(map(pieces, options))
    _check_pieces(count - len(options), span)
    return Extremum(largest, tuple(options), count, depth)


def _check_pieces(count: int, span: Span) -> None:
    if count > MAX_PIECES:
        hint = "each `abs`, `min` or `max` in a sum multiplies the number of pieces"
        raise PropcError(f"this expression has more than {MAX_PIECES} affine pieces", span, hint)


def _map_pieces(value: Scalar, change: Callable[[Affine], Scalar], flip: bool, span: Span) -> Scalar:
    if isinstance(value, Affine):
        return change(value)
    options = [_map_pieces(option, change, flip, span) for option in value.options]
    return extremum(value.largest != flip, options, span)


def negate(value: Scalar, span: Span) -> Scalar:
    return _map_pieces(value, Affine.__neg__, True, span)


def total(values: Sequence[Scalar], span: Span) -> Scalar:
    """The sum. It moves inside every minimum and maximum, so that comparisons stay affine."""
    result: Scalar = Affine.total(value for value in values if isinstance(value, Affine))
    for value in values:
        if isinstance(value, Extremum):
            result = _add(result, value, span)
    return result


def _add(left: Scalar, right: Extremum, span: Span) -> Scalar:
    if isinstance(left, Extremum):
        _check_pieces(left.pieces * right.pieces, span)
    return _map_pieces(left, lambda piece: _map_pieces(right, piece.__add__, False, span), False, span)


def multiply[S: Scalar](left: S, right: S, span: Span) -> S:
    factor, other = constant_of(right), left
    if factor is None:
        factor, other = constant_of(left), right
    if factor is None:
        demand_data(left)
        demand_data(right)
        hint = "one side must be a constant; or compute the product in the model, and constrain that output"
        raise PropcError("a product of two variables is not affine", span, hint)
    scale = factor

    def scaled(piece: Affine) -> Affine:
        product = piece.scaled(scale)
        for number in (product.constant, *(coefficient for _, coefficient in product.terms)):
            checked(number, span)
        return product

    return _map_pieces(other, scaled, factor < 0, span)  # type: ignore[return-value]


def reciprocal(value: Scalar, span: Span) -> Affine:
    divisor = constant_of(value)
    if divisor is None:
        demand_data(value)
        raise PropcError("division by a variable is not affine", span, "every divisor must be a constant")
    if not divisor:
        raise PropcError("division by zero", span)
    return Affine((), 1 / divisor)


def compare(left: Scalar, operator: str, right: Scalar, span: Span) -> Formula:
    """The formula for `left operator right`, whose margin is the difference of the two sides."""
    if operator == "==":
        return And((compare(left, ">=", right, span), compare(left, "<=", right, span)), span)
    if operator == "!=":
        return Not(compare(left, "==", right, span), span)
    larger, smaller = (left, right) if operator[0] == ">" else (right, left)
    if isinstance(larger, Affine) and isinstance(smaller, Affine):
        return _positive(larger - smaller, len(operator) == 1, span)
    return _positive(total([larger, negate(smaller, span)], span), len(operator) == 1, span)


def _positive(margin: Scalar, strict: bool, span: Span) -> Formula:
    if isinstance(margin, Affine):
        if margin.reads_data:
            demand_data(margin)
        return Atom(margin, strict, span)
    terms = tuple(_positive(option, strict, span) for option in margin.options)
    return (Or if margin.largest else And)(terms, span)
