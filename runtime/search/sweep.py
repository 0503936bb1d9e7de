"""Proves the easy members of a family in large batches, and leaves the others to a search each."""

import numpy as np

from propc.runtime.search.task import Task
from propc.runtime.verdicts.outcomes import Progress

_DOMAINS_PER_ROOT = 256


class Sweep:
    def __init__(self, task: Task, entries: list[Progress]) -> None:
        self._task, self._entries = task, entries
        self._roots = [task.roots_of(entry.member) for entry in entries]
        self._branching = task.branching(task.audit(np.concatenate(self._roots), task.subject.arithmetic))
        self._branching.sweep()

    def run(self) -> list[Progress]:
        """Returns the members that stay open."""
        branching, task = self._branching, self._task
        while not (branching.is_exhausted or task.deadline.passed):
            had_new_roots = branching.has_new_roots
            branching.step()
            branching.wanted[branching.unprovable.any(axis=1) | (branching.spent > _DOMAINS_PER_ROOT)] = False
            if had_new_roots and not (branching.has_new_roots or branching.passes):
                branching.retry(1)
        task.judge.accept(self._entries, [task.subject.result(branching.audit)])
        starts = np.cumsum([0, *map(len, self._roots[:-1])])
        for entry, boxes in zip(self._entries, np.add.reduceat(branching.spent, starts).tolist(), strict=True):
            entry.boxes = boxes
            entry.share_done = 0.0 if entry.open.any() else 1.0
        return [entry for entry in self._entries if entry.open.any()]
