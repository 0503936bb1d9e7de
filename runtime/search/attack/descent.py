"""Projected gradient descent on a batch of points. Every point is a column."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from propc.runtime.search.attack.surface import HUGE, Surface
from propc.speclang.numbers import Array, Bools, Floats, Ints

PASSES_PER_STEP = 2.5  # What a step costs, in forward passes.

Parts = tuple[Floats, Floats, Ints]  # Lower and upper ends, and the box of the region that each lies in.


def active_clauses(clauses: Array, margins: Array) -> Ints:
    """A goal's margin is always that of one clause."""
    return np.asarray(np.abs(clauses - margins).argmin(axis=0))


@dataclass(frozen=True, slots=True)
class Plan:
    steps: int
    strides: Floats  # Each point's first step, as a share of its box.
    is_annealed: bool  # Whether strides shrink on a schedule, and not by their success.
    has_few_inputs: bool


class Descent:
    """Points that each lower one clause of one goal, by signed steps with momentum."""

    def __init__(
        self,
        surface: Surface,
        points: Array,
        boxes: Ints,
        targets: Ints,
        aims: Ints,
        plan: Plan,
        random: np.random.Generator,
    ) -> None:
        problem, dtype, count = surface.problem, surface.dtype, len(boxes)
        self._surface, self._boxes, self._targets, self._aims, self._plan = surface, boxes, targets, aims, plan
        self._lower: Array = np.ascontiguousarray(problem.lower[boxes].T, dtype)
        self._upper: Array = np.ascontiguousarray(problem.upper[boxes].T, dtype)
        self._widths, self._points = self._upper - self._lower, np.ascontiguousarray(points)
        self._strides: Array = plan.strides.astype(dtype)
        self._velocity = np.zeros_like(self._points)
        self._momentum = random.choice(np.array([0.6, 0.8, 0.9] if plan.is_annealed else [0, 0, 0.5], dtype), count)
        # Signs suit many inputs, and the gradient's own direction suits a narrow valley among few.
        self._is_steepest = (random.random(count) < 0.5) & plan.has_few_inputs
        self._temperatures = 10 ** random.uniform(*((-1.3, 0.3) if plan.has_few_inputs else (0.2, 0.8)), count)
        self._softness = random.random(count).astype(dtype)
        self._best, self._best_margins = self._points.copy(), np.full((len(problem.case.goals), count), np.inf)
        self._lowest, self._steps_done = np.full(count, np.inf), 0
        self._members = self._rows_of_aims()

    def has_work(self, goals: Bools) -> bool:
        return self._steps_done < self._plan.steps and bool(
            self._surface.witnesses.unbroken(goals)[self._targets].any()
        )

    def advance(self, goals: Bools, seconds: float) -> None:
        offer = partial(self._surface.witnesses.offer, self._best.T, self._boxes, self._best_margins, goals)
        has_offered = False
        for _ in range(math.ceil(seconds / PASSES_PER_STEP / self._surface.seconds(len(self._boxes)))):
            self._step()
            if not has_offered and (self._best_margins[goals] < 0).any():
                offer()
                has_offered = True
            elif self._steps_done < self._plan.steps:
                continue
            if not self.has_work(goals):
                break
        offer()

    def surroundings(self, reach: float) -> Parts:
        """Boxes around the best points, which reach that share of the region's widths to each side."""
        order = np.argsort(self._best_margins[self._targets, np.arange(len(self._boxes))])
        best = order[: 1 + len(order) // 4]
        ends = (np.clip(self._best + side * self._widths, self._lower, self._upper) for side in (-reach, reach))
        lower, upper = (end.T[best].astype(np.float64) for end in ends)
        return lower, upper, self._boxes[best]

    def _rows_of_aims(self) -> Ints:
        """Rows by points. A short clause repeats its rows."""
        clauses = [self._surface.problem.clauses.rows[aim] for aim in self._aims.tolist()]
        width = max(map(len, clauses))
        return np.array([clause + clause[:1] * (width - len(clause)) for clause in clauses]).T

    def _step(self) -> None:
        problem, columns = self._surface.problem, np.arange(len(self._boxes))
        rows, values = self._surface.forward(self._points)
        margins = problem.from_clauses(clauses := problem.clause_margins(rows))
        own, aimed = margins[self._targets, columns], clauses[self._aims, columns]
        improved = own < self._best_margins[self._targets, columns]
        self._best[:, improved], self._best_margins[:, improved] = self._points[:, improved], margins[:, improved]
        self._steps_done += 1
        if self._steps_done == self._plan.steps:
            return
        if (is_spent := (aimed < 0) & (own > 0)).any():  # The goal needs other clauses to fail too.
            self._aims = np.where(is_spent, active_clauses(clauses, own), self._aims)
            self._members, aimed = self._rows_of_aims(), np.where(is_spent, own, aimed)
        if self._plan.is_annealed:
            strides = self._strides * (1 - (self._steps_done - 1) / self._plan.steps) ** 2
        else:
            self._strides *= np.where(aimed < self._lowest, 1.1, 0.55)
            strides, self._lowest = self._strides, np.minimum(self._lowest, aimed)
        # Every row of a clause must fail, so those near the highest share the gradient.
        on_rows = np.zeros(rows.shape, self._points.dtype)
        spread = np.abs(aimed) * self._temperatures + 1 / HUGE
        on_rows[self._members, columns] = np.exp((rows[self._members, columns] - aimed) / spread)
        gradient = self._surface.gradient(values, on_rows, self._softness) * self._widths
        gradient[~np.isfinite(gradient)] = 0
        self._velocity *= self._momentum
        self._velocity += gradient / np.maximum(np.abs(gradient).max(axis=0), np.finfo(gradient.dtype).tiny)
        direction = np.sign(self._velocity)
        if self._is_steepest.any():
            blocked = np.where(self._velocity > 0, self._points <= self._lower, self._points >= self._upper)
            free = self._velocity * ~blocked
            direction = np.where(self._is_steepest, free / (np.abs(free).max(axis=0) + 1 / HUGE), direction)
        moved = self._points - strides * self._widths * direction
        self._points = np.minimum(np.maximum(moved, self._lower), self._upper)
