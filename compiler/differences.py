"""Recognises requirements on the difference between two runs of one model.

For inputs a and b, `c @ (f(b) - f(a))` is the mean of `c @ J(x) @ (b - a)` over the segment between them.
So a lower bound on that product, over all x and all allowed differences, bounds the requirement.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from propc.compiler.boxes import Box
from propc.compiler.compiled import Case
from propc.compiler.system import System
from propc.speclang.affine import FIRST_OUTPUT
from propc.speclang.formula import Atom, Bounds, conjuncts
from propc.speclang.numbers import Floats, Ints, Rationals

_MOST_GOALS = 64


@dataclass(frozen=True, slots=True, eq=False)
class Differences:
    """Goal `goals[k]` holds where `rows[k] @ (f(b) - f(a)) + offsets[k]` is positive."""

    system: System  # One run alone.
    goals: list[int]
    rows: Floats
    offsets: Floats
    limits: Floats  # Lower and upper ends of `b - a`, as far as the region states them.
    shared: Ints

    @staticmethod
    def of(case: Case, system: System) -> Differences | None:
        signature, single = system.signature, system.single_run
        if single is None:
            return None
        outputs, rows = signature.output_size // 2, {}
        for goal, requirement in enumerate(case.requirements):
            if isinstance(requirement.formula, Atom) and not requirement.formula.margin.reads_data:
                row = signature.for_model(requirement.formula.margin)
                second = tuple(term for term in row.terms if term[0] >= FIRST_OUTPUT + outputs)
                if row.terms == tuple((variable - outputs, -coefficient) for variable, coefficient in second) + second:
                    rows[goal] = second, row.constant
        if not 0 < len(rows) <= _MOST_GOALS:
            return None
        matrix = np.zeros((len(rows), outputs))
        for line, (terms, _) in zip(matrix, rows.values(), strict=True):
            for variable, coefficient in terms:
                line[variable - FIRST_OUTPUT - outputs] = coefficient
        offsets = Rationals.of(constant for _, constant in rows.values()).round(np.float64, up=False)
        return Differences(single, list(rows), matrix, offsets, _limits(case, system, system.shared), system.shared)

    def around(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats, Floats]:
        """For boxes over both runs: the ends of a box that holds both runs' inputs, and those of `b - a`."""
        (low_a, low_b), (high_a, high_b) = (np.split(end[:, self.shared], 2, axis=1) for end in (lower, upper))
        least = np.maximum(np.nextafter(low_b - high_a, -np.inf), self.limits[0])
        most = np.minimum(np.nextafter(high_b - low_a, np.inf), self.limits[1])
        return np.minimum(low_a, low_b), np.maximum(high_a, high_b), np.stack([least, most])


def _limits(case: Case, system: System, shared: Ints) -> Floats:
    inputs = len(shared) // 2
    limits: list[tuple[int, bool, Fraction]] = []
    for term in conjuncts(case.region.condition):
        if isinstance(term, Atom) and len(term.margin.terms) == 2:
            form = system.signature.for_model(term.margin)
            (first, weight), (second, other_weight) = form.terms
            if second == first + inputs and weight == -other_weight:
                limits.append((first, other_weight < 0, -form.constant / other_weight))
    variables, is_upper = np.array([limit[:2] for limit in limits], np.int64).reshape(-1, 2).T
    values = Rationals.of(limit[2] for limit in limits)
    box = Box.meeting([Bounds(variables, is_upper == 1, np.zeros(len(limits), np.bool_), values)], inputs)
    ends = np.stack([box.lower.round(np.float64, up=False), box.upper.round(np.float64, up=True)])
    return np.where(shared[inputs:] == shared[:inputs], 0.0, ends)
