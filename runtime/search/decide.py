"""Decides a spec's requirements, property by property."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.lint import emptiness, unboundedness
from propc.compiler.system import Models
from propc.runtime.clock import Deadline
from propc.runtime.search.outcomes import Progress, Verdict
from propc.runtime.search.problem import Problem
from propc.runtime.search.search import Search
from propc.speclang.errors import PropcError

_TURN_SECONDS = 1.0  # Properties take turns, so that a hard one cannot use up the time of the others.
_MOST_AT_ONCE = 16
_EMPTY_IN_REALS = "its region is empty over the reals, but the query's own rounding may admit points"


@dataclass(frozen=True, slots=True)
class Options:
    attack: bool = True
    is_query: bool = False  # Stop at the first witness, and take an empty region as proved, not as an error.


def decide(spec: CompiledSpec, models: Models, progress: list[Progress], deadline: Deadline, options: Options) -> None:
    """Fill `progress` with an entry for each property and member, and work on them until done or out of time."""
    for prop in spec.properties:
        _check(prop.member(0), spec, models, options)
    progress[:] = [
        Progress(prop, member, [Verdict("timeout")] * len(prop.case_of(member).requirements))
        for prop in spec.properties
        for member in range(prop.member_count)
    ]
    waiting, turns = deque(progress), deque[Search]()
    with np.errstate(all="ignore"):
        while (waiting or turns) and not deadline.passed:
            if waiting and len(turns) < _MOST_AT_ONCE:
                entry = waiting.popleft()
                prop = entry.property.member(entry.member)
                if not _check(prop, spec, models, options):
                    verdict = Verdict("unknown", reason=_EMPTY_IN_REALS) if spec.replay else Verdict("certified")
                    entry.verdicts[:] = [verdict] * len(entry.verdicts)
                    entry.is_empty, entry.share_done = not spec.replay, 1.0
                    continue
                search = Search(Problem(spec, prop, models), entry, options.attack, spec.arithmetic)
            else:
                search = turns.popleft()
            turn = Deadline(_TURN_SECONDS)
            while search.goals.any() and not (turn.passed or deadline.passed):
                search.step()
                if options.is_query and search.witnesses.found:
                    return
            if search.goals.any():
                turns.append(search)


def _check(prop: CompiledProperty, spec: CompiledSpec, models: Models, options: Options) -> bool:
    """Raise for whatever would falsify a verdict. Returns whether the region has points."""
    for model in models.system(prop.signature, prop.cases[0].region.shared).models:
        if spec.arithmetic not in (None, "real", model.dtype.__name__):
            raise PropcError(f"the spec is about {spec.arithmetic}, but {model.origin} takes {model.dtype.__name__}")
    empty = emptiness(prop)
    if error := (None if options.is_query else empty) if empty else unboundedness(prop):
        raise error
    return empty is None
