"""Exact affine forms over a spec's scalar variables."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

# Flat input i is variable i and flat output j is variable FIRST_OUTPUT + j, so a variable's number
# does not depend on what is declared after it.
FIRST_OUTPUT = 1 << 32

ZERO, ONE = Fraction(0), Fraction(1)


@dataclass(frozen=True, slots=True)
class Affine:
    """`constant + sum(coefficient * variable)`. Terms are sorted by variable, and none is zero."""

    terms: tuple[tuple[int, Fraction], ...] = ()
    constant: Fraction = ZERO

    @staticmethod
    def variable(variable: int) -> Affine:
        return Affine(((variable, ONE),))

    @staticmethod
    def total(parts: Iterable[Affine]) -> Affine:
        coefficients: dict[int, Fraction] = {}
        constant = ZERO
        for part in parts:
            if part.constant:
                constant = constant + part.constant if constant else part.constant
            for variable, coefficient in part.terms:
                known = coefficients.get(variable)
                coefficients[variable] = coefficient if known is None else known + coefficient
        return Affine(tuple(sorted(term for term in coefficients.items() if term[1])), constant)

    def __add__(self, other: Affine) -> Affine:
        return Affine.total((self, other))

    def __neg__(self) -> Affine:
        return Affine(tuple((variable, -coefficient) for variable, coefficient in self.terms), -self.constant)

    def __sub__(self, other: Affine) -> Affine:
        return self + -other

    def scaled(self, factor: Fraction) -> Affine:
        if not factor:
            return Affine()
        terms = tuple((variable, coefficient * factor) for variable, coefficient in self.terms)
        return Affine(terms, self.constant * factor)

    @property
    def reads_inputs(self) -> bool:
        return bool(self.terms) and self.terms[0][0] < FIRST_OUTPUT

    @property
    def reads_outputs(self) -> bool:
        return bool(self.terms) and self.terms[-1][0] >= FIRST_OUTPUT
