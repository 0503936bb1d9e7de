"""Works on some properties and members in this process: the easy ones in sweeps, and the others in turns."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from propc.runtime.clock import Deadline
from propc.runtime.replay.problem import Problem
from propc.runtime.search.options import Options
from propc.runtime.search.search import Search
from propc.runtime.search.sweep import Sweep
from propc.runtime.search.task import Task
from propc.runtime.verdicts.judge import Judge
from propc.runtime.verdicts.outcomes import Progress

if TYPE_CHECKING:
    from propc.runtime.search.spread.crew import Crew

_TURN_SECONDS = 1.0  # Properties take turns, so that a hard one cannot use up the time of the others.
_MOST_AT_ONCE = 16
_FEWEST_SWEPT = 8
_SWEEP_SECONDS, _FIRST_SWEEP, _LARGEST_SWEEP = 1.0, 8, 4096


def work_on(
    entries: Sequence[Progress], judge: Judge, deadline: Deadline, options: Options, crew: Crew | None = None
) -> None:
    """On the requirements that are open. A search that takes long lends its subtrees to `crew`."""
    turns = deque[Search]()
    with np.errstate(all="ignore"):
        waiting = _unswept(entries, judge, deadline, options)
        while not deadline.passed:
            if len(turns) < _MOST_AT_ONCE and (following := next(waiting, None)):
                task, entry = following
                prop = entry.property.member(entry.member)
                problem = Problem(judge.spec, prop, judge.models) if judge.has_points(entry) else None
                search = Search(task, problem, entry, options.attack, crew.lender(entry) if crew else None)
            elif turns:
                search = turns.popleft()
            else:
                return
            turn = Deadline(_TURN_SECONDS)
            while search.goals.any() and not (turn.passed or deadline.passed):
                search.step()
                if options.is_query and search.has_witness:
                    return
            if search.goals.any():
                turns.append(search)


def _unswept(
    entries: Sequence[Progress], judge: Judge, deadline: Deadline, options: Options
) -> Iterator[tuple[Task, Progress]]:
    """The entries that need a search of their own. A family's others are proved on the way."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.key].append(entry)
    for key, own in groups.items():
        task, plain, others = Task(judge, key, deadline, options.device), list[Progress](), list[Progress]()
        for entry, is_plain in zip(own, judge.are_plain(own).tolist(), strict=True):
            (plain if is_plain and all(v.outcome == "timeout" for v in entry.verdicts) else others).append(entry)
        yield from ((task, entry) for entry in others)
        yield from ((task, entry) for entry in _sweep(task, plain, deadline))


def _sweep(task: Task, entries: list[Progress], deadline: Deadline) -> Iterator[Progress]:
    size, start = _FIRST_SWEEP, 0
    while len(entries) >= _FEWEST_SWEPT and start < len(entries) and not deadline.passed:
        clock = Deadline(_SWEEP_SECONDS)
        rest, start = Sweep(task, entries[start : start + size]).run(), start + size
        size = size if clock.passed else min(_LARGEST_SWEEP, 4 * size)
        yield from rest
    yield from entries[start:]
