"""Decides a spec's requirements, property by property."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.lint import emptiness, unboundedness
from propc.compiler.net import NoRule
from propc.compiler.regions import Region
from propc.compiler.system import Models, System
from propc.runtime.checker.claims import Claim, claims_of
from propc.runtime.checker.network import Network
from propc.runtime.checker.subject import Subject
from propc.runtime.clock import Deadline
from propc.runtime.search.devices import check_device
from propc.runtime.search.outcomes import Progress, Verdict
from propc.runtime.search.problem import Problem
from propc.runtime.search.search import Search
from propc.runtime.search.sweep import Sweep
from propc.runtime.search.task import Task
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath
from propc.speclang.formula import TRUE
from propc.speclang.numbers import Bools

_TURN_SECONDS = 1.0  # Properties take turns, so that a hard one cannot use up the time of the others.
_MOST_AT_ONCE = 16
_FEWEST_SWEPT = 8
_SWEEP_SECONDS, _FIRST_SWEEP, _LARGEST_SWEEP = 1.0, 8, 4096


@dataclass(frozen=True, slots=True)
class Options:
    attack: bool = True
    is_query: bool = False  # Stop at the first witness, and take an empty region as proved, not as an error.
    device: str = "cpu"
    solver: str | None = None  # For what stays open, with a folder that keeps its files.
    solver_files: StrPath | None = None


def decide(spec: CompiledSpec, models: Models, progress: list[Progress], deadline: Deadline, options: Options) -> None:
    """Fill `progress` with an entry for each property and member, and work on them until done or out of time."""
    check_device(options.device)
    for prop in spec.properties:
        _check(prop.member(0), spec, models, options)
    progress[:] = [
        Progress(prop, member, [Verdict("timeout")] * len(prop.case_of(member).requirements))
        for prop in spec.properties
        for member in range(prop.member_count)
    ]
    waiting, turns = _unswept(spec, models, progress, deadline, options), deque[Search]()
    with np.errstate(all="ignore"):
        while not deadline.passed:
            if len(turns) < _MOST_AT_ONCE and (following := next(waiting, None)):
                task, entry = following
                prop = entry.property.member(entry.member)
                entry.is_empty = not _check(prop, spec, models, options)
                search = Search(task, None if entry.is_empty else Problem(spec, prop, models), entry, options.attack)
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
    spec: CompiledSpec, models: Models, progress: list[Progress], deadline: Deadline, options: Options
) -> Iterator[tuple[Task, Progress]]:
    """The entries that need a search of their own. A family's others are proved on the way."""
    networks, start = dict[System, Network](), 0
    for prop in spec.properties:
        entries = progress[start : (start := start + prop.member_count)]
        for claim in claims_of(prop.statement):
            case = prop.cases[claim.variant]
            task = Task(Subject(claim, models, spec.arithmetic, networks), case, deadline, options.device)
            for member in claim.members.tolist():
                entries[member].subject = task.subject
            is_plain = _are_plain(claim, case.region, options)
            plain = [entries[member] for member in claim.members[is_plain]]
            yield from ((task, entries[member]) for member in claim.members[~is_plain])
            yield from ((task, entry) for entry in _sweep(task, plain, deadline, options.attack))


def _are_plain(claim: Claim, region: Region, options: Options) -> Bools:
    """By member: whether its region is bounded, and surely not empty where that would be an error."""
    lower, upper = claim.root_ends.swapaxes(0, 1)
    is_sure = np.isfinite(upper - lower).all(axis=1)
    if not options.is_query:
        is_wide = upper - lower > 1e-12 * (np.abs(lower) + np.abs(upper)) + 1e-200
        is_sure &= is_wide.all(axis=1) & (region.condition is TRUE)
    return np.isin(claim.members, claim.root_members) & ~np.isin(claim.members, claim.root_members[~is_sure])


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


def _check(prop: CompiledProperty, spec: CompiledSpec, models: Models, options: Options) -> bool:
    """Raise for whatever would falsify a verdict. Returns whether the region has points."""
    for model in models.system(prop.signature, prop.cases[0].region.shared).models:
        if spec.arithmetic not in (None, "real", model.dtype.__name__):
            raise PropcError(f"the spec is about {spec.arithmetic}, but {model.origin} takes {model.dtype.__name__}")
    empty = emptiness(prop)
    if error := (None if options.is_query else empty) if empty else unboundedness(prop):
        raise error
    return empty is None
