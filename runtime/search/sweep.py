"""Proves the easy members of a family in large batches, and leaves the others to a search each."""

import numpy as np

from propc.runtime.search.branching import Branching
from propc.runtime.search.outcomes import Evidence, Progress
from propc.runtime.search.task import Task

_DOMAINS_PER_ROOT = 256


class Sweep:
    """It always allows for the model's rounding, so that no member needs the replay that a real-only proof does."""

    def __init__(self, task: Task, entries: list[Progress]) -> None:
        self._task, self.entries = task, entries
        subject, roots = task.subject, np.concatenate([task.roots_of(entry.member) for entry in entries])
        audit = task.audit(roots, subject.deployed)
        self._splits, self._evidence = task.has_few_inputs(roots), Evidence(subject, audit, roots)
        self._branching = Branching(audit, task.evaluator, self._splits, task.device)

    def run(self) -> list[Progress]:
        """Returns the members that stay open."""
        branching, task, deadline = self._branching, self._task, self._branching.audit.deadline
        while not (branching.is_exhausted or (deadline and deadline.passed)):
            had_new_roots = branching.has_new_roots
            branching.step()
            branching.wanted[branching.unprovable.any(axis=1) | (branching.spent > _DOMAINS_PER_ROOT)] = False
            if had_new_roots and not branching.has_new_roots and self._splits:
                branching.release(np.ones(branching.wanted.shape[1], np.bool_))
        margins, start, rest = task.lowest(branching.audit.result()), 0, []
        for entry in self.entries:
            own = slice(start, start := start + len(task.roots_of(entry.member)))
            entry.boxes = int(branching.spent[own].sum())
            if (margins[own] >= 0).all():
                entry.evidence, entry.share_done = [self._evidence], 1.0
                entry.verdicts[:] = map(task.certified, margins[own].min(axis=0).tolist())
            else:
                rest.append(entry)
        return rest
