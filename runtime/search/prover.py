"""Proves one member's requirements in one arithmetic, by the methods that suit its model and its region."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from propc.runtime.checker.subject import Result
from propc.runtime.clock import Deadline
from propc.runtime.replay.problem import Problem
from propc.runtime.search.attempts import Setback
from propc.runtime.search.branching import Branching, Probes
from propc.runtime.search.slope_search import SlopeSearch
from propc.runtime.search.task import Task
from propc.speclang.numbers import Bools, Floats, Ints
from propc.speclang.spec import Arithmetic

if TYPE_CHECKING:
    from propc.runtime.search.splitting import Splitting
    from propc.runtime.search.spread.subtrees import Lender

MakeLender = Callable[[Branching, Problem], "Lender"]

# Once a proof seems out of reach, this many more boxes or domains may still bring a witness or settle a tie.
_BOXES_AFTER_A_TIE, _DOMAINS_AFTER_A_TIE = 20_000, 200
_HANDOVER_SECONDS = 0.5  # How long goals that the kernel has finished wait for the others.
_ALONE_SECONDS = 1.0  # Most proofs end before workers could help.
_ROOT_SECONDS, _ROOT_PASSES = 2.0, 12  # For better bounds on the roots, before neurons are split.


class Prover:
    """Goals are requirements here. `problem` is None for a region that is believed to be empty."""

    def __init__(
        self, task: Task, roots: Ints, arithmetic: Arithmetic, problem: Problem | None, lender: MakeLender | None
    ) -> None:
        self.arithmetic, self._task, self._problem = arithmetic, task, problem
        self._splits_inputs = task.has_few_inputs(roots)
        self._branching = task.branching(task.audit(roots, arithmetic))
        self._lender = lender(self._branching, problem) if lender and problem else None
        self._alone = Deadline(_ALONE_SECONDS)
        self._kernel: Splitting | None = None
        self._slopes: SlopeSearch | None = None
        self._slope_roots = roots if task.subject.has_differences and problem else None
        self._held = np.ones(task.requirements.count, np.bool_)  # Those not yet released to the branching.
        self._boxes_left = np.full(len(self._held), _BOXES_AFTER_A_TIE)
        self._domains_left = np.full(len(self._held), _DOMAINS_AFTER_A_TIE)
        self._root_seconds = self._slope_credit = self._waited = 0.0

    @property
    def boxes(self) -> int:
        others = (self._kernel.boxes_bounded if self._kernel else 0) + (self._slopes.spent if self._slopes else 0)
        return int(self._branching.spent.sum()) + others

    @property
    def share_done(self) -> float:
        return self._kernel.share_closed if self._kernel and self._held.any() else self._branching.share_closed

    @property
    def obstacle(self) -> str:
        """Why the proof cannot go on, whatever the model."""
        if self._branching.is_full or (self._kernel and self._kernel.is_full):
            return "the search reached its memory limit"
        return self._lender.failure if self._lender else ""

    @property
    def is_confirming(self) -> bool:
        """Whether all that is left has been proved by the kernel, so that an attack would be wasted."""
        nodes = self._branching.nodes
        return not self._held.any() and bool(nodes) and all(node.guide >= 0 for node in reversed(nodes))

    def frontier(self) -> tuple[Floats, Floats, Ints] | None:
        return self._kernel.frontier() if self._kernel else None

    @property
    def _searches(self) -> list[Branching | SlopeSearch]:
        return [self._branching, *([self._slopes] if self._slopes else [])]

    def results(self) -> list[Result]:
        return [self._task.subject.result(search.audit) for search in self._searches]

    def setback(self, requirement: int) -> Setback | None:
        """What stands in the way of its proof, if that is known."""
        goals = self._task.requirements.goals_of(np.arange(len(self._held)) == requirement)
        return next((setback for goal, setback in self._branching.setbacks.items() if goals[goal]), None)

    def margins(self, goals: Bools) -> Floats:
        """By requirement, as the checker has them: zero or more where proved. Only finished `goals` are looked up."""
        searches = self._searches
        finished = np.any([~search.open_domains.any(axis=0) for search in searches], axis=0)
        if not (goals & self._task.requirements.lowest(finished)).any():
            return np.full(len(goals), -np.inf)
        return self._task.requirements.lowest(
            np.max([search.audit.result() for search in searches], axis=0).min(axis=0)
        )

    def hopeless(self) -> Bools:
        if self._slopes and self._slopes.wanted.any():
            return np.zeros_like(self._held)
        is_over = (self._domains_left <= 0) | (self._branching.is_exhausted & ~self._held)
        return np.asarray(is_over | bool(self.obstacle))

    def step(self, goals: Bools) -> Probes | None:
        """The probes' roots are the problem's boxes."""
        started, branching = perf_counter(), self._branching
        branching.wanted &= self._task.requirements.goals_of(goals & (self._domains_left > 0))
        self._held &= goals
        if (
            self._slopes
            and (self._slope_credit >= 0 or branching.is_exhausted)
            and self._slopes.step(self._task.requirements.goals_of(goals))
        ):
            self._slope_credit -= perf_counter() - started
            return None
        probes, lender = None, self._lender if self._alone.passed else None
        if branching.has_new_roots:
            probes = self._branch()
            self._root_seconds = perf_counter() - started
        elif self._slope_roots is not None:
            self._slopes = SlopeSearch(self._task.audit(self._slope_roots, self.arithmetic, by_slopes=True))
            self._slope_roots = None
        elif lender and not (branching.is_exhausted or (branching.is_stuck and branching.nodes)):
            probes = lender.step()
        elif not branching.is_exhausted:
            probes = self._branch()
        elif self._held.any() and self._problem and self._splits_inputs and self._task.suits_kernel and not lender:
            probes = self._explore(self._problem)
        elif self._held.any() and (passes := self._more_passes()):
            branching.retry(passes)
        elif self._held.any():
            branching.release(self._task.requirements.goals_of(self._held))
            self._held[:] = False
        self._slope_credit += perf_counter() - started
        return probes

    def _more_passes(self) -> int:
        """Splitting a neuron keeps the roots' bounds, so those deserve more work first."""
        if self._splits_inputs or self._branching.passes > 1:
            return 0
        passes = min(_ROOT_PASSES, int(_ROOT_SECONDS / self._root_seconds))
        return 1 if not self._branching.passes else passes * (passes > 2)

    def _branch(self) -> Probes | None:
        branching, before = self._branching, self._branching.spent.sum()
        probes = branching.step()
        self._domains_left -= ~self._task.requirements.lowest(np.all(~branching.unprovable, axis=0)) * (
            branching.spent.sum() - before
        )
        if not (probes and (problem := self._problem)):
            return None
        return Probes(probes.points, problem.nearest_boxes(probes.points))

    def _explore(self, problem: Problem) -> Probes | None:
        """The kernel runs ahead. What it proves or gives up goes to the branching, which alone counts."""
        if self._kernel is None:
            # Imported late: many questions are settled before LLVM is needed.
            from propc.runtime.bounds.box_bounds import load_kernel
            from propc.runtime.search.splitting import Splitting

            load_kernel()
            self._kernel = Splitting(problem)
            self._branching.audit.walk.use_compiled_loops()
        started, kernel, before = perf_counter(), self._kernel, self._kernel.boxes_bounded
        exploring = self._held & (kernel.open_boxes > 0) & (self._boxes_left > 0)
        probes = kernel.step(exploring) if exploring.any() and not kernel.is_exhausted else None
        self._boxes_left -= kernel.unprovable * (kernel.boxes_bounded - before)
        proved = self._held & (kernel.open_boxes == 0)
        given_up = self._held & ~proved & ((self._boxes_left <= 0) | kernel.is_exhausted)
        self._waited += (perf_counter() - started) * (proved | given_up).any()
        if self._waited > _HANDOVER_SECONDS or ((proved | given_up) == self._held).all():
            self._branching.release(self._task.requirements.goals_of(proved), kernel.tree.guide())
            self._branching.release(self._task.requirements.goals_of(given_up))
            self._held, self._waited = self._held & ~(proved | given_up), 0.0
        return probes
