"""Proves the easy members of a family in large batches, and leaves the others to a search each."""

import numpy as np

from propc.runtime.search.attempts import goal_margins
from propc.runtime.search.outcomes import Evidence, Progress
from propc.runtime.search.task import Task
from propc.speclang.numbers import Bools

_DOMAINS_PER_ROOT = 256


class Sweep:
    def __init__(self, task: Task, entries: list[Progress], attack: bool) -> None:
        self._task, self.entries, self._attack = task, entries, attack
        subject, roots = task.subject, np.concatenate([task.roots_of(entry.member) for entry in entries])
        self._branching = task.branching(roots, subject.arithmetic)
        self._branching.sweep()
        self._evidence = Evidence.of(subject, self._branching.audit, roots)

    def run(self) -> list[Progress]:
        """Returns the members that stay open."""
        branching, task = self._branching, self._task
        while not (branching.is_exhausted or task.deadline.passed):
            had_new_roots = branching.has_new_roots
            branching.step()
            branching.wanted[branching.unprovable.any(axis=1) | (branching.spent > _DOMAINS_PER_ROOT)] = False
            if had_new_roots and not (branching.has_new_roots or branching.passes):
                branching.retry(1)
        margins, start, rest = task.lowest(branching.audit.result()), 0, []
        if self._attack and task.subject.arithmetic == "real":
            margins[self._fails_replay()] = -np.inf
        for entry in self.entries:
            own = slice(start, start := start + len(task.roots_of(entry.member)))
            entry.boxes = int(branching.spent[own].sum())
            if (margins[own] >= 0).all():
                entry.evidence, entry.share_done = [self._evidence], 1.0
                entry.verdicts[:] = map(task.certified, margins[own].min(axis=0).tolist())
            else:
                rest.append(entry)
        return rest

    def _fails_replay(self) -> Bools:
        """By root: whether the model's own rounding may break a goal at its centre or at one of two corners."""
        audit, system = self._branching.audit, self._task.subject.system
        (lower, upper), fails = audit.claim.root_ends[audit.roots].swapaxes(0, 1), np.zeros(len(audit.roots), np.bool_)
        for points in (lower, (lower + upper) / 2, upper):
            outputs = np.array([system.run(point) for point in points])
            margins = goal_margins(audit, points.T, outputs.T, audit.roots)
            fails |= ~((margins > 0).all(axis=0) & np.isfinite(outputs).all(axis=1))
        return fails
