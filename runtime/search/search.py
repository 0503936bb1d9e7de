"""Works on one plain property, by attack and proof in turn."""

from time import perf_counter

import numpy as np

from propc.compiler.net import NoRule
from propc.runtime.checker.subject import Result
from propc.runtime.replay.problem import Problem
from propc.runtime.replay.witness import Witnesses
from propc.runtime.search import reasons
from propc.runtime.search.attack import Attack
from propc.runtime.search.branching import Probes
from propc.runtime.search.prover import MakeLender, Prover
from propc.runtime.search.task import Task
from propc.runtime.verdicts.judge import NOT_FINITE
from propc.runtime.verdicts.outcomes import Progress, Verdict
from propc.speclang.formula import TRUE
from propc.speclang.numbers import Bools

_ATTACK_SHARE = 0.2  # Of the time spent on proving.
_DESCENTS = 16
_LAST_ROUNDS, _ROUNDS_WITHOUT_BOUNDS = 4, 20  # Of the attack, before the answer is unknown.


class Search:
    """`problem` is None for a region that is believed to be empty."""

    def __init__(
        self, task: Task, problem: Problem | None, progress: Progress, attack: bool, lender: MakeLender | None = None
    ) -> None:
        self._task, self._problem, self._progress, self._lender = task, problem, progress, lender
        self.goals: Bools = progress.open  # Those without a final verdict.
        self._witnesses = Witnesses(problem) if problem else None
        self._attack = Attack(problem, self._witnesses) if attack and problem and self._witnesses else None
        self._roots, self._attack_credit = task.roots_of(progress.member), 0.0
        self._prover: Prover | None = None
        self._worst: Probes | None = None  # In the worst open domains, for the attack to start from.
        self._proving = self.goals.copy()
        self._for_reals = np.zeros_like(self.goals)  # Those that only a proof over the reals can still explain.
        self._rounds_left, self._earlier_boxes = _LAST_ROUNDS, progress.boxes

    @property
    def has_witness(self) -> bool:
        return any(verdict.witness for verdict in self._progress.verdicts)

    def step(self) -> None:
        started, is_proving = perf_counter(), (self._proving & self.goals).any()
        if not is_proving and (self._for_reals & self.goals).any():
            self._proving, self._for_reals, self._earlier_boxes = (
                self._for_reals,
                self._for_reals & False,
                self._progress.boxes,
            )
            self._prover = Prover(self._task, self._roots, "real", self._problem, self._lender)
        elif self._attack and (self._attack_credit >= 0 if is_proving else self._rounds_left):
            self._attack.run(self.goals, self._prover.frontier() if self._prover else None)
            if self._worst:
                self._attack.descend_from(*self._worst, self.goals)
            self._worst = None
            self._attack_credit -= perf_counter() - started
            self._rounds_left -= not is_proving
        elif not is_proving:
            for goal in np.flatnonzero(self.goals).tolist():
                self._settle(goal, self._progress.verdicts[goal])
        elif self._prover is None:
            self._start()
        else:
            self._prove(self._prover)
            self._attack_credit += _ATTACK_SHARE * (perf_counter() - started) * (not self._prover.is_confirming)
        self._settle_witnesses()
        if not self.goals.any():
            self._progress.share_done = 1.0

    def _start(self) -> None:
        subject = self._task.subject
        try:
            if np.inf in subject.claim.property.rounding_error:
                self._give_up(self.goals, reasons.QUERY_ROUNDS)
            elif len(self._roots):
                self._prover = Prover(self._task, self._roots, subject.arithmetic, self._problem, self._lender)
            else:
                self._submit(self.goals, [])
        except NoRule as error:
            self._give_up(self.goals, error.reason)
            self._rounds_left = _ROUNDS_WITHOUT_BOUNDS

    def _prove(self, prover: Prover) -> None:
        probes = prover.step(goals := self._proving & self.goals)
        if probes:
            self._progress.open_points = list(probes.points)
        if probes and self._attack and self._problem and self._witnesses:
            self._witnesses.offer(*probes, seen := self._problem.margins(probes.points), self.goals)
            order = np.argsort(seen[self.goals].min(axis=0))[:_DESCENTS]
            self._worst = Probes(probes.points[order], probes.roots[order])
        self._progress.boxes, self._progress.share_done = self._earlier_boxes + prover.boxes, prover.share_done
        if (proved := goals & (prover.margins(goals) >= 0)).any():
            self._accept(prover, proved)
        hopeless = goals & ~proved & prover.hopeless()
        for goal in np.flatnonzero(hopeless).tolist():
            reason = prover.obstacle or reasons.explained(prover.setback(goal), self._attack is not None)
            self._give_up(np.arange(len(goals)) == goal, reason)
        if hopeless.any() and prover.arithmetic != "real" and not prover.obstacle:
            self._for_reals |= hopeless

    def _accept(self, prover: Prover, proved: Bools) -> None:
        witnesses, asked = self._witnesses, self._task.subject.arithmetic
        seen = witnesses.replay_likeliest() if self._attack and witnesses else None
        if witnesses and witnesses.saw_non_finite:
            self._give_up(proved, NOT_FINITE)
        elif prover.arithmetic != asked:
            self._give_up(proved, reasons.REAL_ONLY.format(asked))
        else:
            self._settle_witnesses()
            self._submit(proved, prover.results())
            # With a condition, a goal's margin at a point need not be the requirement's.
            if seen is not None and self._problem and self._problem.case.region.condition is TRUE:
                for goal, margin in enumerate(seen.tolist()):
                    self._progress.note_margin(goal, margin)

    def _submit(self, proved: Bools, results: list[Result]) -> None:
        self._task.judge.accept([self._progress], results)
        self.goals &= self._progress.open
        self._give_up(proved & self.goals, reasons.UNCONFIRMED)

    def _settle_witnesses(self) -> None:
        for goal, witness in self._witnesses.found.items() if self._witnesses else ():
            self._settle(goal, Verdict("violated", seen_margin=witness.margin, witness=witness))

    def _give_up(self, goals: Bools, reason: str) -> None:
        self._progress.give_up(goals, reason)
        self._proving = self._proving & ~goals

    def _settle(self, goal: int, verdict: Verdict) -> None:
        self._progress.settle(goal, verdict)
        self.goals[goal] = False
