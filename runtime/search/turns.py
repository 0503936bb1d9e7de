"""Works on some properties and members in this process: the easy ones in sweeps, and the others in turns."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from propc.compiler.compiled import CompiledProperty
from propc.compiler.lint import emptiness, unboundedness
from propc.compiler.net import NoRule
from propc.compiler.regions import Region
from propc.runtime.checker.claims import Claim
from propc.runtime.clock import Deadline
from propc.runtime.search.attempts import are_free
from propc.runtime.search.options import Options
from propc.runtime.search.outcomes import Progress
from propc.runtime.search.problem import Problem
from propc.runtime.search.search import Search
from propc.runtime.search.subjects import Subjects
from propc.runtime.search.sweep import Sweep
from propc.runtime.search.task import Task
from propc.speclang.errors import PropcError
from propc.speclang.formula import TRUE
from propc.speclang.numbers import Bools

if TYPE_CHECKING:
    from propc.runtime.search.spread.crew import Crew

_TURN_SECONDS = 1.0  # Properties take turns, so that a hard one cannot use up the time of the others.
_MOST_AT_ONCE = 16
_FEWEST_SWEPT = 8
_SWEEP_SECONDS, _FIRST_SWEEP, _LARGEST_SWEEP = 1.0, 8, 4096


def work_on(
    entries: Sequence[Progress], subjects: Subjects, deadline: Deadline, options: Options, crew: Crew | None = None
) -> None:
    """On the requirements that have no verdict yet. A search that takes long lends its subtrees to `crew`."""
    waiting, turns = _unswept(entries, subjects, deadline, options), deque[Search]()
    with np.errstate(all="ignore"):
        while not deadline.passed:
            if len(turns) < _MOST_AT_ONCE and (following := next(waiting, None)):
                task, entry = following
                prop = entry.property.member(entry.member)
                entry.is_empty = not has_points(prop, subjects, options)
                problem = None if entry.is_empty else Problem(subjects.spec, prop, subjects.models)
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


def has_points(prop: CompiledProperty, subjects: Subjects, options: Options) -> bool:
    """Whether the region of a plain property has any. Raises for whatever would falsify a verdict."""
    arithmetic = subjects.spec.arithmetic
    for model in subjects.models.system(prop.signature, prop.cases[0].region.shared).models:
        if arithmetic not in (None, "real", model.dtype.__name__):
            raise PropcError(f"the spec is about {arithmetic}, but {model.origin} takes {model.dtype.__name__}")
    empty = emptiness(prop)
    if error := (None if options.is_query else empty) if empty else unboundedness(prop):
        raise error
    return empty is None


def _unswept(
    entries: Sequence[Progress], subjects: Subjects, deadline: Deadline, options: Options
) -> Iterator[tuple[Task, Progress]]:
    """The entries that need a search of their own. A family's others are proved on the way."""
    groups = defaultdict(list)
    for entry in entries:
        groups[subjects.key_of(entry)].append(entry)
    for key, own in groups.items():
        subject, case = subjects[key], own[0].property.cases[key[1]]
        task, plain, others = Task(subject, case, deadline, options.device), list[Progress](), list[Progress]()
        for entry, is_plain in zip(own, _are_plain(subject.claim, own, case.region, options), strict=True):
            entry.subject = subject
            (plain if is_plain and all(v.outcome == "timeout" for v in entry.verdicts) else others).append(entry)
        yield from ((task, entry) for entry in others)
        yield from ((task, entry) for entry in _sweep(task, plain, deadline, options.attack))


def _are_plain(claim: Claim, entries: Sequence[Progress], region: Region, options: Options) -> Bools:
    """By entry: whether its region is bounded, and surely not empty where that would be an error."""
    members = [entry.member for entry in entries]
    roots = np.isin(claim.root_members, members)
    lower, upper = claim.root_ends[roots].swapaxes(0, 1)
    is_sure = np.isfinite(upper - lower).all(axis=1)
    if not options.is_query:
        is_sure &= are_free(lower, upper).all(axis=1) & (region.condition is TRUE)
    return np.isin(members, claim.root_members) & ~np.isin(members, claim.root_members[roots][~is_sure])


def _sweep(task: Task, entries: list[Progress], deadline: Deadline, attack: bool) -> Iterator[Progress]:
    size, start = _FIRST_SWEEP, 0
    while len(entries) >= _FEWEST_SWEPT and start < len(entries) and not deadline.passed:
        try:
            clock, sweep = Deadline(_SWEEP_SECONDS), Sweep(task, entries[start : start + size], attack)
        except NoRule:
            break
        rest, start = sweep.run(), start + size
        size = size if clock.passed else min(_LARGEST_SWEEP, 4 * size)
        yield from rest
    yield from entries[start:]
