"""Works on one property, by attack and input splitting in turn."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from propc.compiler.differences import Differences
from propc.runtime.search.attack import Attack
from propc.runtime.search.outcomes import Progress, Verdict
from propc.runtime.search.problem import Problem
from propc.runtime.search.witness import Witnesses
from propc.speclang.formula import TRUE
from propc.speclang.numbers import Bools
from propc.speclang.spec import Arithmetic

if TYPE_CHECKING:
    from propc.runtime.search.splitting import Splitting

_ATTACK_SHARE = 0.2  # Of the time spent on splitting.
_BOXES_AFTER_A_TIE = 20_000  # How long to go on looking for a witness once a proof is out of reach.

_TIE = "its margin comes within rounding of zero, or below, but no input of the model's type was found to break it"
_NO_ATTACK = "it cannot be proved, and the attack is off"
_NOT_FINITE = "it holds over the reals, but the model overflows on this region"
_REAL_ONLY = "it holds over the reals, but the spec asks for {}, whose rounding the proof does not cover"
_MEMORY = "the search reached its memory limit"


class Search:
    def __init__(self, problem: Problem, progress: Progress, attack: bool, arithmetic: Arithmetic | None) -> None:
        self._problem, self._progress, self._arithmetic = problem, progress, arithmetic
        self.goals: Bools = np.ones(len(progress.verdicts), np.bool_)  # Those without a verdict.
        self.witnesses = Witnesses(problem)
        self._attack = Attack(problem, self.witnesses) if attack else None
        self._margins: Splitting | None = None
        self._slopes: Splitting | None = None
        self._slope_goals = np.zeros_like(self.goals)
        self._attack_credit = self._slope_credit = 0.0
        self._boxes_left = np.full(len(self.goals), _BOXES_AFTER_A_TIE)

    def step(self) -> None:
        started = perf_counter()
        if self._attack and self._attack_credit >= 0:
            self._attack.run(self.goals, self._margins.frontier() if self._margins else None)
            self._attack_credit -= perf_counter() - started
        elif self._margins is None:
            self._start_splitting()
        else:
            if self._slopes and self._slope_credit >= 0 and (self._slope_goals & self.goals).any():
                self._split_for_slopes(self._slopes)
                self._slope_credit -= perf_counter() - started
            else:
                self._split_for_margins(self._margins)
                self._slope_credit += perf_counter() - started
            self._attack_credit += _ATTACK_SHARE * (perf_counter() - started)
        for goal, witness in self.witnesses.found.items():
            if self._progress.verdicts[goal].witness is None:
                self._settle(goal, Verdict("violated", seen_margin=witness.margin, witness=witness))
        if not self.goals.any():
            self._progress.share_done = 1.0

    def _start_splitting(self) -> None:
        # Imported late: the first attack often settles the matter before numba is needed.
        from propc.runtime.bounds.box_bounds import load_kernel
        from propc.runtime.search.margin_rule import MarginRule
        from propc.runtime.search.slope_rule import SlopeRule
        from propc.runtime.search.splitting import Splitting

        load_kernel()
        self._margins = Splitting(MarginRule(self._problem))
        self._progress.tree = self._margins.tree
        if differences := Differences.of(self._problem.case, self._problem.system):
            rule = SlopeRule(self._problem, differences)
            self._slopes, self._slope_goals = Splitting(rule), rule.goals.copy()

    def _split_for_slopes(self, splitting: Splitting) -> None:
        before = splitting.boxes_bounded
        splitting.step(self._slope_goals & self.goals)
        self._progress.boxes += splitting.boxes_bounded - before
        self._settle_proved(splitting)
        # The slope rule only suffices, so where it fails the margin rule goes on alone.
        self._slope_goals &= ~(splitting.unprovable | splitting.is_exhausted | splitting.is_full)

    def _split_for_margins(self, splitting: Splitting) -> None:
        before = splitting.boxes_bounded
        probes = splitting.step(self.goals)
        if probes and self._attack:
            self.witnesses.offer(*probes, self.goals)
        self._boxes_left -= splitting.unprovable * (splitting.boxes_bounded - before)
        self._progress.boxes += splitting.boxes_bounded - before
        self._progress.share_done = splitting.share_closed
        self._settle_proved(splitting)
        hopeless = (self._boxes_left <= 0) | splitting.is_exhausted | splitting.is_full
        reason = _MEMORY if splitting.is_full else _TIE if self._attack else _NO_ATTACK
        for goal in np.flatnonzero(self.goals & hopeless).tolist():
            self._settle(goal, Verdict("unknown", reason=reason))

    def _settle_proved(self, splitting: Splitting) -> None:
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

    def _settle(self, goal: int, verdict: Verdict) -> None:
        self._progress.verdicts[goal], self.goals[goal] = verdict, False
