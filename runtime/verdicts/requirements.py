"""Relates the simplified requirements that a report lists to the goals of the checker's claim."""

import numpy as np

from propc.compiler.compiled import Case
from propc.compiler.passes import Simplifier
from propc.runtime.checker.claims import Claim
from propc.speclang.formula import conjuncts
from propc.speclang.frozen import Sealed
from propc.speclang.numbers import Array, Bools


class Requirements(Sealed):
    """A requirement counts as proved once every goal of the claim that it stems from is, and every goal that the
    compiler has simplified away. So a fault in the compiler's passes cannot drop a goal.
    """

    def __init__(self, claim: Claim, case: Case) -> None:
        self.count = len(case.requirements)
        self._goal_count = len(claim.statements)
        simplify, places = Simplifier(), dict[object, list[int]]()
        for place, requirement in enumerate(case.requirements):
            places.setdefault(simplify(requirement.formula), []).append(place)
        pairs = list[tuple[int, int]]()
        for goal, statement in enumerate(claim.statements):
            parts = conjuncts(simplify(case.region.with_shared_inputs(statement)))
            own = [place for part in parts for place in places.get(part, [])]
            pairs += [(place, goal) for place in own or range(self.count)]
        unmatched = set(range(self.count)) - {place for place, _ in pairs}
        pairs += [(place, goal) for place in unmatched for goal in range(self._goal_count)]
        self._requirements, self._goals = np.array(sorted(pairs)).T
        self._starts = np.searchsorted(self._requirements, np.arange(self.count))

    def goals_of(self, requirements: Bools) -> Bools:
        """By goal: whether one of the `requirements` needs it."""
        needed = np.zeros(self._goal_count, np.bool_)
        needed[self._goals[requirements[self._requirements]]] = True
        return needed

    def lowest(self, by_goal: Array) -> Array:
        """By requirement: the least value of the goals that it needs. Goals are along the last axis."""
        return np.minimum.reduceat(by_goal[..., self._goals], self._starts, axis=-1)
