"""Decides exactly whether a formula over affine comparisons can hold: simplex over the rationals, and case splits."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from propc.compiler.boxes import Box
from propc.speclang.affine import FIRST_OUTPUT, ONE, ZERO
from propc.speclang.formula import And, Atom, Formula, Or, fold

# `(a, b)` is a + b * delta for an infinitely small positive delta, which is how strict bounds stay exact.
_Value = tuple[Fraction, Fraction]
_Limits = tuple[_Value | None, _Value | None]

_EFFORT = 300_000  # Operations on fractions: about a second.


class _OutOfEffort(Exception):
    pass


def can_hold(formula: Formula, boxes: Sequence[Box], effort: int = _EFFORT) -> bool | None:
    """Whether a simplified formula holds for some inputs in `boxes` and some outputs. None if that is too hard."""
    solver = _Solver(effort)
    try:
        return any(solver.search(formula, box) for box in boxes)
    except _OutOfEffort:
        return None


def _plus(value: _Value, factor: Fraction, other: _Value) -> _Value:
    return value[0] + factor * other[0], value[1] + factor * other[1]


class _Solver:
    def __init__(self, effort: int) -> None:
        self._effort = effort

    def _spend(self, effort: int) -> None:
        self._effort -= effort
        if self._effort < 0:
            raise _OutOfEffort

    def search(self, formula: Formula, box: Box) -> bool:
        """Solve for the comparisons that must hold, and split only on an `or` that the solution breaks."""
        stack: list[tuple[list[Atom], list[Or], Formula]] = [([], [], formula)]
        while stack:
            atoms, choices, new = stack.pop()
            terms = new.terms if isinstance(new, And) else (new,)
            atoms = atoms + [term for term in terms if isinstance(term, Atom)]
            choices = choices + [term for term in terms if isinstance(term, Or)]
            point = self._solve(atoms, box)
            if point is None:
                continue
            truths = self._truths(choices, point, box)
            broken = [choice for choice, truth in zip(choices, truths, strict=True) if not truth]
            if not broken:
                return True
            split = min(broken, key=lambda choice: len(choice.terms))
            rest = [choice for choice in choices if choice is not split]
            stack += [(atoms, rest, term) for term in reversed(split.terms)]
        return False

    def _truths(self, formulas: Sequence[Formula], point: dict[int, _Value], box: Box) -> list[bool]:
        def truth(node: Formula, terms: list[bool]) -> bool:
            if not isinstance(node, Atom):
                return all(terms) if isinstance(node, And) else any(terms)
            self._spend(1 + len(node.margin.terms))
            value = node.margin.constant, ZERO
            for variable, coefficient in node.margin.terms:
                if variable not in point:
                    point[variable] = _start(_limits(box, variable))
                value = _plus(value, coefficient, point[variable])
            return value > (ZERO, ZERO) if node.strict else value >= (ZERO, ZERO)

        return fold(formulas, truth)

    def _solve(self, atoms: list[Atom], box: Box) -> dict[int, _Value] | None:
        """A point that meets `atoms`. Each atom's terms become a slack variable, numbered below zero."""
        limits: dict[int, _Limits] = {}
        point: dict[int, _Value] = {}
        basis: dict[int, dict[int, Fraction]] = {}
        for slack, atom in enumerate(atoms, -len(atoms)):
            self._spend(1 + len(atom.margin.terms))
            basis[slack], point[slack] = dict(atom.margin.terms), (ZERO, ZERO)
            limits[slack] = (-atom.margin.constant, ONE * atom.strict), None
            for variable, coefficient in atom.margin.terms:
                if variable not in limits:
                    limits[variable] = _limits(box, variable)
                    point[variable] = _start(limits[variable])
                point[slack] = _plus(point[slack], coefficient, point[variable])

        def room(variable: int, up: bool) -> int:
            """1 if `variable` can move that way, 0 if it is at its limit, and -1 if it is past it."""
            limit, value = limits[variable][up], point[variable]
            return 1 if limit is None else 0 if limit == value else 1 if (value < limit) == up else -1

        # Taking the lowest numbers first is Bland's rule, so this ends.
        while broken := min(((v, up) for v in basis for up in (False, True) if room(v, up) < 0), default=None):
            leaving, too_high = broken
            row = basis.pop(leaving)
            entering = min((v for v, weight in row.items() if room(v, (weight > 0) != too_high) > 0), default=None)
            target = limits[leaving][too_high]
            if entering is None or target is None:
                return None
            self._spend(len(basis) + len(row))
            weight = row.pop(entering)
            step = _plus((ZERO, ZERO), 1 / weight, _plus(target, -ONE, point[leaving]))
            point[leaving], point[entering] = target, _plus(point[entering], ONE, step)
            solved = {variable: -other / weight for variable, other in row.items()} | {leaving: 1 / weight}
            for variable, other_row in basis.items():
                if factor := other_row.pop(entering, None):
                    self._spend(len(solved) * (1 + factor.denominator.bit_length() // 256))
                    point[variable] = _plus(point[variable], factor, step)
                    for term, coefficient in solved.items():
                        other_row[term] = other_row.get(term, ZERO) + factor * coefficient
                        if not other_row[term]:
                            del other_row[term]
            basis[entering] = solved
        return point


def _limits(box: Box, variable: int) -> _Limits:
    if variable >= FIRST_OUTPUT:
        return None, None
    lower, upper = (
        (end.exact(variable), inward * bool(is_open[variable])) if np.isfinite(end.nearest[variable]) else None
        for end, is_open, inward in ((box.lower, box.lower_open, ONE), (box.upper, box.upper_open, -ONE))
    )
    return lower, upper


def _start(limits: _Limits) -> _Value:
    return limits[0] or limits[1] or (ZERO, ZERO)
