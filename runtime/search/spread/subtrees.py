"""Lends the open domains of one proof to workers for a slice of time, and takes back their steps and what is left."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from propc.runtime.clock import Deadline
from propc.runtime.replay.problem import Problem
from propc.runtime.search.attempts import domains_of
from propc.runtime.search.branching import Branching, Loan, Probes, Repayment
from propc.runtime.search.spread.crew import Crew
from propc.runtime.search.task import Task
from propc.runtime.verdicts.judge import Judge
from propc.runtime.verdicts.outcomes import Key
from propc.runtime.workers import Failure
from propc.speclang.numbers import Bools, Floats

_FIRST_SECONDS, _SLICE_SECONDS, _WAIT_SECONDS = 0.15, 1.5, 0.05
_LARGEST_LOAN, _MOST_PROBES = 4096, 16


class Lender:
    def __init__(self, crew: Crew, key: Key, member: int, branching: Branching, problem: Problem) -> None:
        self._crew, self._key, self._member, self._branching, self._problem = crew, key, member, branching, problem
        self._subject = crew.judge.subject(key)
        self._points: list[Floats] = []
        self.failure, self._patience = "", 1

    def step(self) -> Probes | None:
        branching, pool = self._branching, self._crew.pool
        while branching.nodes and pool.has_room and not self.failure:
            lanes = max(1, pool.size)
            # While there are too few domains for all, a short slice makes more.
            seconds = _SLICE_SECONDS if len(branching.nodes) + pool.unfinished > 2 * lanes else _FIRST_SECONDS
            loan = branching.lend(min(_LARGEST_LOAN, -(-len(branching.nodes) // (lanes + 1))), self._subject)
            job = _Slice(self._key, self._member, loan, seconds, self._crew.deadline.left, self._crew.options.device)
            self._crew.submit(job.work, seconds * self._patience, partial(self._receive, loan))
        pool.collect(_WAIT_SECONDS)
        if not self._points:
            return None
        points, self._points = np.concatenate(self._points), []
        return Probes(points, self._problem.nearest_boxes(points))

    def _receive(self, loan: Loan, result: tuple[Repayment, Floats] | Failure) -> None:
        if not isinstance(result, Failure):
            self._branching.take_back(result[0], self._subject)
            self._points += [result[1]] * bool(len(result[1]))
        elif result.kind == "hung":
            self._branching.recall(loan)
            self._patience *= 16
        else:  # Its domains stay open in the checker's books.
            self.failure = f"a worker failed: {result.message}"


@dataclass(frozen=True)
class _Slice:
    key: Key
    member: int
    loan: Loan
    seconds: float
    seconds_left: float  # Of the whole search.
    device: str

    def work(self, judge: Judge) -> tuple[Repayment, Floats]:
        """Also returns the likeliest witnesses."""
        task, loan = Task(judge, self.key, Deadline(self.seconds_left), self.device), self.loan
        branching = task.branching(task.subject.borrow(loan.domains, task.deadline))
        problem, clock = _problem(judge, self.key.property, self.member), Deadline(self.seconds)
        branching.borrow(loan)
        suspects = _Suspects(problem, ~task.requirements.lowest(~np.asarray(loan.wanted.any(axis=0))))
        with np.errstate(all="ignore"):
            if task.has_few_inputs(branching.audit.roots) and task.suits_kernel:
                _guide_by_kernel(task, problem, branching, suspects, Deadline(self.seconds / 2))
            while branching.nodes and not task.deadline.passed:
                suspects.add(branching.step())
                if (clock.passed and not branching.has_guided) or branching.is_stuck:
                    break
        return branching.repayment(task.subject), suspects.points


@lru_cache(maxsize=4)
def _problem(judge: Judge, place: int, member: int) -> Problem:
    return Problem(judge.spec, judge.spec.properties[place].member(member), judge.models)


class _Suspects:
    """The points with the lowest margins of the requirements `goals`."""

    def __init__(self, problem: Problem, goals: Bools) -> None:
        self._problem, self._goals = problem, goals
        self.points = np.zeros((0, problem.signature.input_size))

    def add(self, probes: Probes | None) -> None:
        if probes:
            points = np.concatenate([self.points, probes.points])
            lowest = self._problem.margins(points)[self._goals].min(axis=0, initial=np.inf)
            self.points = points[np.argsort(lowest)[:_MOST_PROBES]]


def _guide_by_kernel(task: Task, problem: Problem, branching: Branching, suspects: _Suspects, clock: Deadline) -> None:
    from propc.runtime.search.splitting import Splitting

    nodes, inputs = branching.nodes, problem.signature.input_size
    lower, upper = np.ascontiguousarray(branching.audit.ends(domains_of(nodes))[:2, :inputs].swapaxes(1, 2))
    pending = ~task.requirements.lowest(~np.array([node.goals for node in nodes]))
    kernel = Splitting(problem, (lower, upper, pending))
    branching.audit.walk.use_compiled_loops()
    while not (kernel.is_exhausted or kernel.unprovable.any()):
        suspects.add(kernel.step(kernel.open_boxes > 0))
        if clock.passed:
            break
    # Only the checker's own search can settle a tie, so then nothing waits for the kernel.
    branching.follow(kernel.tree.guide(() if kernel.unprovable.any() else kernel.unexplored))
