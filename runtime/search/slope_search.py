"""Splits one run's inputs until the model's slope proves a requirement on the difference between two runs."""

import numpy as np

from propc.runtime.checker.audit import MOST_ENTRIES, Audit
from propc.runtime.checker.lines import LOWER, NOISE, UPPER
from propc.runtime.checker.network import Linear, times
from propc.runtime.checker.slopes import SlopeAudit
from propc.runtime.checker.steps import Close, Prove, Split, Tighten
from propc.runtime.checker.walk import Effort
from propc.speclang.numbers import Bools, Floats, Ints

_LARGEST_BATCH, _MOST_OPEN = 256, 1 << 15


class SlopeSearch:
    """This rule only suffices, so a goal is dropped as soon as the slope at one point is too steep for it."""

    def __init__(self, audit: Audit) -> None:
        assert isinstance(audit, SlopeAudit)
        self.audit, self.spent, self._stack = audit, 0, np.zeros(1, np.int64)
        self.wanted = np.ones(len(audit.places), np.bool_)
        self._clauses = np.array([goal[0] for goal in audit.claim.logic.goals])
        self._rows = np.array([audit.claim.logic.clauses[clause][0] for clause in self._clauses])
        self.open_domains = np.ones(audit.result().shape, np.int64)
        self._influence = _influence(audit)

    def step(self, goals: Bools) -> bool:
        """Returns whether there was anything to do."""
        audit = self.audit
        self.wanted &= goals[audit.places] & (0 < len(self._stack) < _MOST_OPEN)
        if not self.wanted.any():
            return False
        room = max(1, min(_LARGEST_BATCH, MOST_ENTRIES // audit.walk.network.variables // len(self.wanted)))
        domains, self._stack = self._stack[-room:], self._stack[:-room]
        self.spent += len(domains)
        audit.apply(Tighten(domains, np.array(Effort(1))))
        for goal, is_open in enumerate(self._open(domains)):
            none, own = np.zeros((0, is_open.sum())), domains[is_open]
            audit.apply(Prove(own, np.full(len(own), self._clauses[goal]), none, own[:0], none, own[:0], none))
        is_open = self._open(domains)
        audit.apply(Close(domains[~is_open.any(axis=0)]))
        if is_open.any():
            self._split(domains[is_open.any(axis=0)], is_open[:, is_open.any(axis=0)])
        if not len(self._stack):
            self.open_domains[:, audit.places] = ~self.wanted
            self.wanted[:] = False
        return True

    def _open(self, domains: Ints) -> Bools:
        return np.asarray((self.audit.goal_floors(domains) < 0) & self.wanted[:, None])

    def _split(self, domains: Ints, is_open: Bools) -> None:
        audit, ends = self.audit, self.audit.ends(domains)
        lower, upper = ends[:NOISE, : len(self._influence)]
        middles = lower / 2 + upper / 2
        scores = (upper - lower) * (self._influence[:, None] + 1e-300) * ((lower < middles) & (middles < upper))
        ends[[LOWER, UPPER], : len(middles)] = middles
        points = audit.walk.tightened(ends[:, :, -8:], Effort(1))[: NOISE + 1]
        for goal in np.flatnonzero(is_open.any(axis=1)):
            is_possible = (audit.bounds(points, np.full(points.shape[2], self._rows[goal])) > 0).all()
            self.wanted[goal] = is_possible and scores.any(axis=0).all()
        axes = scores.argmax(axis=0)
        self._stack = np.append(self._stack, audit.apply(Split(domains, axes, middles[axes, np.arange(len(axes))])))


def _influence(audit: Audit) -> Floats:
    """How strongly each input moves the neurons that read it."""
    steps = audit.walk.network.steps
    weights = [np.zeros(step.size) for step in steps]
    for step, own in zip(steps[:-3:][::-1], weights[:-3][::-1], strict=True):
        for k, source in enumerate(step.sources):
            matrix = step.magnitudes[k] if isinstance(step, Linear) else None
            weights[source] += times(None if matrix is None else matrix.T, own) if isinstance(step, Linear) else 1
    return weights[0]
