"""Decides a spec's requirements, by attack and input splitting in turn."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Literal

import numpy as np

from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.lint import emptiness, unboundedness
from propc.compiler.system import Models
from propc.runtime.clock import Deadline
from propc.runtime.search.attack import Attack
from propc.runtime.search.problem import Problem
from propc.runtime.search.tree import SplitTree
from propc.runtime.search.witness import Witness, Witnesses
from propc.speclang.errors import PropcError
from propc.speclang.formula import TRUE
from propc.speclang.numbers import Bools
from propc.speclang.spec import Arithmetic

if TYPE_CHECKING:
    from propc.runtime.search.splitting import Splitting

Outcome = Literal["certified", "violated", "unknown", "timeout"]

_ATTACK_SHARE = 0.2  # Of the time spent on splitting.
_TURN_SECONDS = 1.0  # Properties take turns, so that a hard one cannot use up the time of the others.
_MOST_AT_ONCE = 16
_BOXES_AFTER_A_TIE = 20_000  # How long to go on looking for a witness once a proof is out of reach.

_TIE = "its margin comes within rounding of zero, or below, but no input of the model's type was found to break it"
_NO_ATTACK = "it cannot be proved, and the attack is off"
_NOT_FINITE = "it holds over the reals, but the model overflows on this region"
_REAL_ONLY = "it holds over the reals, but the spec asks for {}, whose rounding the proof does not cover"
_MEMORY = "the search reached its memory limit"


@dataclass(frozen=True, slots=True)
class Verdict:
    """On one requirement. Its lowest margin on the region lies between `proved_margin` and `seen_margin`."""

    outcome: Outcome
    proved_margin: float | None = None
    seen_margin: float | None = None
    witness: Witness | None = None
    reason: str = ""


@dataclass(slots=True)
class Progress:
    """What is known so far of one property, or one member of a family. Another thread may read it at any time."""

    property: CompiledProperty
    member: int
    verdicts: list[Verdict]
    is_empty: bool = False
    boxes: int = 0
    share_done: float = 0.0
    tree: SplitTree | None = None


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
    waiting, turns = deque(progress), deque[_Search]()
    with np.errstate(all="ignore"):
        while (waiting or turns) and not deadline.passed:
            if waiting and len(turns) < _MOST_AT_ONCE:
                entry = waiting.popleft()
                prop = entry.property.member(entry.member)
                if not _check(prop, spec, models, options):
                    entry.verdicts[:] = [Verdict("certified")] * len(entry.verdicts)
                    entry.is_empty, entry.share_done = True, 1.0
                    continue
                search = _Search(Problem(spec, prop, models), entry, options.attack, spec.arithmetic)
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


class _Search:
    def __init__(self, problem: Problem, progress: Progress, attack: bool, arithmetic: Arithmetic | None) -> None:
        self._problem, self._progress, self._arithmetic = problem, progress, arithmetic
        self.goals: Bools = np.ones(len(progress.verdicts), np.bool_)  # Those without a verdict.
        self.witnesses = Witnesses(problem)
        self._attack = Attack(problem, self.witnesses) if attack else None
        self._splitting: Splitting | None = None
        self._attack_credit = 0.0
        self._boxes_left = np.full(len(self.goals), _BOXES_AFTER_A_TIE)

    def step(self) -> None:
        started = perf_counter()
        if self._attack and self._attack_credit >= 0:
            self._attack.run(self.goals, self._splitting.frontier() if self._splitting else None)
            self._attack_credit -= perf_counter() - started
        elif self._splitting is None:
            # Imported late: the first attack often settles the matter before numba is needed.
            from propc.runtime.search.splitting import Splitting

            self._splitting = Splitting(self._problem)
            self._progress.tree = self._splitting.tree
        else:
            self._split(self._splitting)
            self._attack_credit += _ATTACK_SHARE * (perf_counter() - started)
        for goal, witness in self.witnesses.found.items():
            if self._progress.verdicts[goal].witness is None:
                self._settle(goal, Verdict("violated", seen_margin=witness.margin, witness=witness))
        if not self.goals.any():
            self._progress.share_done = 1.0

    def _split(self, splitting: Splitting) -> None:
        corners = splitting.step(self.goals)
        if corners and self._attack:
            self.witnesses.offer(*corners, self.goals)
        self._boxes_left -= splitting.unprovable * (splitting.boxes_bounded - self._progress.boxes)
        self._progress.boxes, self._progress.share_done = splitting.boxes_bounded, splitting.share_closed

        proved = np.flatnonzero(self.goals & (splitting.open_boxes == 0)).tolist()
        seen = self.witnesses.replay_likeliest() if proved and self._attack else None
        for goal in proved:
            # With a condition, a goal's margin at a point need not be the requirement's.
            lowest = float(seen[goal]) if seen is not None and self._problem.case.region.condition is TRUE else None
            if self.witnesses.saw_non_finite:
                self._settle(goal, Verdict("unknown", reason=_NOT_FINITE))
            elif self._arithmetic not in (None, "real"):
                self._settle(goal, Verdict("unknown", reason=_REAL_ONLY.format(self._arithmetic)))
            elif goal not in self.witnesses.found:
                self._settle(goal, Verdict("certified", float(splitting.lower_margins[goal]), lowest))
        hopeless = (self._boxes_left <= 0) | splitting.is_exhausted | splitting.is_full
        reason = _MEMORY if splitting.is_full else _TIE if self._attack else _NO_ATTACK
        for goal in np.flatnonzero(self.goals & hopeless).tolist():
            self._settle(goal, Verdict("unknown", reason=reason))

    def _settle(self, goal: int, verdict: Verdict) -> None:
        self._progress.verdicts[goal], self.goals[goal] = verdict, False
