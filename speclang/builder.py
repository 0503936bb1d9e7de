"""Formulas and boxes written in Python."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from propc.speclang import formula
from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError
from propc.speclang.evaluation import holds, margins
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.numbers import Array, Floats, checked


class Misuse(PropcError, TypeError):
    """An operator that has no meaning on symbolic terms."""


class BadValue(PropcError, ValueError):
    pass


def _constant(value: object) -> Fraction:
    """A float stands for the decimal that Python prints."""
    if isinstance(value, Term):
        raise Misuse("a product of symbolic terms is not affine", hint="compute it in `verification_model`")
    if not isinstance(value, Real):
        raise Misuse(f"expected a number, not a {type(value).__name__}")
    if not math.isfinite(value):
        raise BadValue(f"a constant must be finite, not {value}")
    return checked(Fraction(value) if isinstance(value, int | Fraction) else Fraction(repr(float(value))))


def _form(value: object) -> Affine:
    return value.form if isinstance(value, Term) else Affine((), _constant(value))


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    form: Affine

    __array_ufunc__ = None  # So that a NumPy number on the left defers to these operators.

    def __add__(self, other: object) -> Term:
        return Term(self.form + _form(other))

    def __sub__(self, other: object) -> Term:
        return Term(self.form - _form(other))

    def __rsub__(self, other: object) -> Term:
        return Term(_form(other) - self.form)

    def __neg__(self) -> Term:
        return Term(-self.form)

    def __mul__(self, factor: object) -> Term:
        return Term(self.form.scaled(_constant(factor)))

    def __truediv__(self, divisor: object) -> Term:
        if not _constant(divisor):
            raise BadValue("division by zero")
        return Term(self.form.scaled(1 / _constant(divisor)))

    __radd__, __rmul__ = __add__, __mul__

    def __ge__(self, other: object) -> Condition:
        return Ge(self, other)

    def __le__(self, other: object) -> Condition:
        return Le(self, other)

    def __gt__(self, other: object) -> Condition:
        return Gt(self, other)

    def __lt__(self, other: object) -> Condition:
        return Lt(self, other)

    def __eq__(self, other: object) -> NoReturn:
        raise Misuse("`==` and `!=` on outputs would hinge on rounding", hint="write two inequalities with a tolerance")

    def __bool__(self) -> NoReturn:
        raise Misuse("a term has no truth value")


class Outputs:
    """`Outputs()[i]` is the model's flat output i."""

    def __getitem__(self, index: int) -> Term:
        if not isinstance(index, Integral) or not 0 <= index < MAX_TENSOR_SIZE:
            raise BadValue(f"an output's index is a whole number from 0, not {index!r}")
        return Term(Affine.variable(FIRST_OUTPUT + int(index)))

    def __iter__(self) -> NoReturn:
        raise Misuse("`Outputs()` does not know how many there are", hint="index it, as in `y[i] for i in range(n)`")


@dataclass(frozen=True, slots=True, eq=False)
class Condition:
    formula: formula.Formula

    def __bool__(self) -> NoReturn:
        hint = "write `And(...)` or `Or(...)`"
        raise Misuse("Python's `and`, `or` and chained comparisons would drop part of a formula", hint=hint)

    def margin(self, outputs: ArrayLike) -> Floats:
        """For outputs along the last axis."""
        y = self._array(outputs)
        flat = y.reshape(-1, y.shape[-1])
        return margins([self.formula], flat[:, :0], flat).reshape(y.shape[:-1])

    def holds(self, outputs: ArrayLike) -> Array:
        """Exactly, strictness included."""
        y = self._array(outputs)
        if not np.isfinite(y).all():
            raise BadValue("the outputs must be finite")
        truths = [holds(self.formula, [], list(map(Fraction, row))) for row in y.reshape(-1, y.shape[-1]).tolist()]
        return np.array(truths).reshape(y.shape[:-1])

    def _array(self, outputs: ArrayLike) -> Floats:
        try:
            y = np.asarray(outputs, np.float64)
        except (RuntimeError, TypeError, ValueError) as error:
            raise BadValue(f"the outputs must be an array of numbers: {error}") from error
        atoms = (node for node in formula.nodes([self.formula]) if isinstance(node, formula.Atom))
        read = (variable - FIRST_OUTPUT for atom in atoms for variable, _ in atom.margin.terms)
        needed = max(read, default=0) + 1
        if not y.ndim or y.shape[-1] < needed:
            raise BadValue(f"the formula reads {needed} output(s), and they have the shape {list(y.shape)}")
        return y


def _comparison(larger: object, smaller: object, strict: bool, scale: float) -> Condition:
    if _constant(scale) <= 0:
        raise BadValue(f"a scale must be positive, not {scale}")
    return Condition(formula.Atom((_form(larger) - _form(smaller)).scaled(1 / _constant(scale)), strict))


def Ge(left: object, right: object, scale: float = 1) -> Condition:
    """`left >= right`, with its margin divided by `scale`."""
    return _comparison(left, right, False, scale)


def Le(left: object, right: object, scale: float = 1) -> Condition:
    return _comparison(right, left, False, scale)


def Gt(left: object, right: object, scale: float = 1) -> Condition:
    return _comparison(left, right, True, scale)


def Lt(left: object, right: object, scale: float = 1) -> Condition:
    return _comparison(right, left, True, scale)


def _formulas(terms: tuple[Any, ...]) -> tuple[formula.Formula, ...]:
    if not terms or not all(isinstance(term, Condition) for term in terms):
        raise Misuse("`And` and `Or` take one or more comparisons or formulas")
    return tuple(term.formula for term in terms)


def And(*terms: Condition) -> Condition:
    return Condition(formula.And(_formulas(terms)))


def Or(*terms: Condition) -> Condition:
    return Condition(formula.Or(_formulas(terms)))


class Box:
    """A closed box in the model's own input coordinates."""

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        try:
            self.lower, self.upper = (
                np.array(e.detach().cpu().numpy() if hasattr(e, "detach") else e, np.float64) for e in (lower, upper)
            )
        except (TypeError, ValueError) as error:
            raise BadValue(f"the ends of a box must be arrays of numbers: {error}") from error
        if self.lower.shape != self.upper.shape or not self.lower.size:
            raise BadValue(f"the ends of a box have the shapes {list(self.lower.shape)} and {list(self.upper.shape)}")
        if not (np.isfinite(self.lower) & np.isfinite(self.upper) & (self.lower <= self.upper)).all():
            raise BadValue("the ends of a box must be finite, with the lower never above the upper")
        self.lower.flags.writeable = self.upper.flags.writeable = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lower.shape

    def __repr__(self) -> str:
        return f"Box({self.lower.tolist()}, {self.upper.tolist()})"
