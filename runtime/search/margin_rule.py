"""The general way to prove goals on a box: bound their margins with the kernel."""

import numpy as np

from propc.compiler.clauses import to_clauses
from propc.runtime.bounds.box_bounds import BoxBounds
from propc.runtime.search.problem import Problem
from propc.runtime.search.splitting import Assessment, Boxes
from propc.speclang.numbers import Bools, Floats

_NEAR_ERROR = 8  # A margin within this many times the rounding allowance is out of a bound's reach.


class MarginRule:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._clauses = problem, to_clauses(problem.circuit.gates)
        self.kernel = BoxBounds(problem.layers, self._clauses.rows)
        self.lower, self.upper = problem.lower, problem.upper
        self.goals: Bools = np.ones(len(problem.case.goals), np.bool_)

    def assess(self, boxes: Boxes) -> Assessment:
        wanted = np.ascontiguousarray(self._clauses.under(boxes.goals) & ~(boxes.bounds > 0))
        batch = self.kernel(boxes.lower, boxes.upper, wanted, boxes.states, boxes.bounds)
        lower_margins = self._clauses.gates.evaluate(boxes.bounds.T).T
        return Assessment(lower_margins, batch.scores, batch.corners, _NEAR_ERROR * batch.errors)

    def margins(self, points: Floats) -> Floats:
        return self._problem.margins(points)
