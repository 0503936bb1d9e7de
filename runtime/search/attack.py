"""Looks for counterexamples by sampling and projected gradient descent."""

import numpy as np

from propc.runtime.search.problem import Problem
from propc.runtime.search.witness import Witnesses
from propc.speclang.numbers import Array, Bools, Floats, Ints

_FIRST_SAMPLES, _MOST_SAMPLES = 256, 4096
_MOST_PRODUCTS = 1 << 31  # Multiplications in one pass, which keeps each well under a second.


class Attack:
    """Each round is larger than the last, up to a limit, so that easy cases stay quick."""

    def __init__(self, problem: Problem, witnesses: Witnesses) -> None:
        self._problem, self._witnesses = problem, witnesses
        self._random = np.random.default_rng(0)
        self._rounds = 0
        weights = sum(layer.weight.size for layer in problem.layers.layers)
        self._most = int(np.clip(_MOST_PRODUCTS // (weights + 64 * problem.layers.value_count), 8, _MOST_SAMPLES))

    def run(self, goals: Bools, hints: tuple[Floats, Floats, Ints] | None = None) -> None:
        """Attack `goals`. `hints` are open parts of the region: lower and upper ends, and the box of each."""
        problem, random = self._problem, self._random
        count = min(self._most, _FIRST_SAMPLES << min(self._rounds, 8))
        steps = min(6 + 6 * self._rounds, 24)
        self._rounds += 1
        lower, upper, boxes = problem.lower, problem.upper, np.arange(len(problem.lower))
        if hints and self._rounds % 2:
            lower, upper, boxes = hints
        chosen = random.integers(len(boxes), size=count)
        points, boxes = self._sample(lower[chosen], upper[chosen]), boxes[chosen]
        values = problem.from_rows(problem.fast_layers.forward(points.T)[0])
        self._witnesses.offer(points, boxes, values, goals)

        remaining = [goal for goal in np.flatnonzero(goals).tolist() if goal not in self._witnesses.found]
        if not remaining:
            return
        # The starts are shared among the goals, and each goal takes its lowest samples.
        starts = np.arange(max(count // 16, min(len(remaining), count)))
        targets = random.permutation(remaining)[starts % len(remaining)]
        ranked = np.argsort(values[targets[: len(remaining)]], axis=1)
        picked = ranked[starts % len(remaining), starts // len(remaining)]
        self._descend(points[picked], boxes[picked], targets, goals, steps)

    def _sample(self, lower: Floats, upper: Floats) -> Array:
        """Points of every kind from uniform to corners, since extremes often lie on or near the faces."""
        random, dtype = self._random, self._problem.system.dtype
        place = random.random(lower.shape, np.float32) * 2 - 1
        stretch = random.choice(np.array([1, 1, 1.2, 2, 100], np.float32), (len(lower), 1))
        place = np.clip(place * stretch, -1, 1)
        return np.asarray((lower + upper) / 2 + (upper - lower) / 2 * place).astype(dtype)

    def _descend(self, points: Array, boxes: Ints, targets: Ints, goals: Bools, steps: int) -> None:
        problem, layers, columns = self._problem, self._problem.fast_layers, np.arange(len(points))
        lower, upper = (end[boxes].T.astype(points.dtype) for end in (problem.lower, problem.upper))
        stride = (upper - lower) * (10 ** self._random.uniform(-2, -0.5, len(points))).astype(points.dtype)
        best, current = points.T.copy(), points.T.copy()
        best_values = np.full((len(goals), len(points)), np.inf)
        for _ in range(steps):
            rows, hidden = layers.forward(current)
            values = problem.from_rows(rows)
            own = values[targets, columns]
            better = own < best_values[targets, columns]
            best[:, better], best_values[:, better] = current[:, better], values[:, better]
            stride *= np.where(better, 1.1, 0.55).astype(points.dtype)
            # A margin is always the value of one row, so that row's gradient is the margin's.
            active = np.zeros_like(rows)
            active[np.abs(rows - own).argmin(axis=0), columns] = 1
            current = np.clip(current - stride * np.sign(layers.gradient(hidden, active)), lower, upper)
        self._witnesses.offer(best.T, boxes, best_values, goals)
