"""The attack on a model that can only be run."""

import math
from time import perf_counter

import numpy as np

from propc.runtime.replay.problem import WIDE, Problem
from propc.runtime.replay.witness import Witnesses
from propc.speclang.numbers import Array, Bools, Floats, Ints


class LocalSearch:
    """Spreads points evenly, and varies each goal's best point."""

    def __init__(self, problem: Problem, witnesses: Witnesses, random: np.random.Generator) -> None:
        self._problem, self._witnesses, self._random = problem, witnesses, random
        self._free = np.flatnonzero((problem.upper - problem.lower > 1e-12 * np.abs(problem.upper)).any(axis=0))
        # The generalised golden ratio, whose powers make a sequence that leaves no large gap.
        ratio = 2.0
        for _ in range(30):
            ratio = (1 + ratio) ** (1 / (max(len(self._free), 1) + 1))
        self._leaps = ratio ** -np.arange(1.0, len(self._free) + 1)
        if len(self._free) > WIDE:
            self._leaps = random.random(len(self._free))
        self._tries = self._spread = 0

    def run(self, goals: Bools, seconds: float) -> None:
        end = perf_counter() + seconds
        while (remaining := np.flatnonzero(self._witnesses.unbroken(goals))).size and perf_counter() < end:
            self._tries += 1
            # With few inputs, spreading can cover the region. With many, only variation gets anywhere.
            is_spread = self._tries == 1 or (self._tries % 4 == 0) == (len(self._free) > WIDE)
            point, box = self._next_spread() if is_spread else self._varied(int(self._random.choice(remaining)))
            self._try(point, box, goals)

    def try_points(self, points: Array, boxes: Ints, goals: Bools, end: float) -> None:
        for point, box in zip(points, boxes.tolist(), strict=True):
            self._try(point, box, goals)
            if perf_counter() > end:
                return

    def _try(self, point: Array, box: int, goals: Bools) -> None:
        self._witnesses.offer(point[None], np.array([box]), self._problem.margins(point[None]), goals)

    def _next_spread(self) -> tuple[Floats, int]:
        turn, box = divmod(self._spread, len(self._problem.lower))
        self._spread += 1
        lower, upper = self._problem.lower[box], self._problem.upper[box]
        shares = np.full(len(lower), 0.5)
        shares[self._free] = np.clip(1.02 * ((0.5 + turn * self._leaps) % 1) - 0.01, 0, 1)
        return lower + shares * (upper - lower), box

    def _varied(self, goal: int) -> tuple[Floats, int]:
        """A run of neighbouring inputs, or a scattered set, moves by anything from a little to the whole box."""
        (point, box), random, size = self._witnesses.lowest_at[goal], self._random, len(self._free)
        lower, upper = self._problem.lower[box], self._problem.upper[box]
        count = min(size, math.ceil(max(size, 1) ** random.random() - random.random()))
        if random.random() < 0.5:
            moved, noise = np.roll(self._free, random.integers(size + 1))[:count], random.normal(size=1)
        else:
            moved, noise = random.choice(self._free, count, replace=False), random.normal(size=count)
        point = point.astype(np.float64)
        point[moved] += noise * (upper - lower)[moved] * 10 ** random.uniform(-2.5 if size <= WIDE else -0.5, 0.7)
        return np.clip(point, lower, upper), box
