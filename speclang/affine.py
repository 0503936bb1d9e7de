"""Exact affine forms over a spec's scalar variables."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction

# Flat input i is variable i and flat output j is variable FIRST_OUTPUT + j. In a family, the variable
# FIRST_DATUM + k stands for column k of the members' data.
FIRST_OUTPUT = 1 << 32
FIRST_DATUM = 2 << 32

ZERO, ONE = Fraction(0), Fraction(1)


@dataclass(frozen=True, slots=True)
class Affine:
    """`constant + sum(coefficient * variable)`. Terms are sorted by variable, and none is zero."""

    terms: tuple[tuple[int, Fraction], ...] = ()
    constant: Fraction = ZERO

    def __hash__(self) -> int:
        # A fraction's own hash takes a modular inverse.
        ratios = [(variable, coefficient.as_integer_ratio()) for variable, coefficient in self.terms]
        return hash((self.constant.as_integer_ratio(), *ratios))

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
        return Affine(tuple(sorted([term for term in coefficients.items() if term[1]])), constant)

    def __add__(self, other: Affine) -> Affine:
        if not other.terms:
            return Affine(self.terms, self.constant + other.constant) if other.constant else self
        return Affine.total((self, other))

    def __neg__(self) -> Affine:
        terms = tuple([(variable, -coefficient) for variable, coefficient in self.terms])
        return Affine(terms, self.constant and -self.constant)

    def __sub__(self, other: Affine) -> Affine:
        return self + -other

    def scaled(self, factor: Fraction) -> Affine:
        if not factor:
            return Affine()
        if factor == 1:
            return self
        terms = tuple([(variable, factor if own is ONE else own * factor) for variable, own in self.terms])
        return Affine(terms, self.constant and self.constant * factor)

    def substituted(self, replace: Callable[[int], Affine | None]) -> Affine:
        """With each variable put in terms of what `replace` gives for it, if anything."""
        parts = [Affine((), self.constant)]
        for term in self.terms:
            value = replace(term[0])
            parts.append(Affine((term,)) if value is None else value.scaled(term[1]))
        return Affine.total(parts)

    def split_data(self) -> tuple[Affine, Affine]:
        """The terms on inputs and outputs, and the rest, which is a constant for each member of a family."""
        cut = sum(variable < FIRST_DATUM for variable, _ in self.terms)
        return Affine(self.terms[:cut]), Affine(self.terms[cut:], self.constant)

    @property
    def reads_outputs(self) -> bool:
        return any(FIRST_OUTPUT <= variable < FIRST_DATUM for variable, _ in self.terms)

    @property
    def reads_data(self) -> bool:
        return bool(self.terms) and self.terms[-1][0] >= FIRST_DATUM
