"""Turns promising points into counterexamples, on the user's own model and in exact arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from propc.runtime.search.problem import Problem
from propc.speclang.evaluation import holds, margins
from propc.speclang.numbers import Array, Bools, Floats, Ints
from propc.speclang.spec import Tensor, scalings

_REPLAYS_PER_GOAL = 3
_REPLAYS_PER_OFFER = 48
_NEAR_ZERO = 1e-6
_LARGEST = 10**300


@dataclass(frozen=True, slots=True, eq=False)
class Witness:
    """A point of the region at which the model breaks a requirement."""

    x: tuple[Fraction, ...]  # Flat, in declared units.
    y: tuple[Fraction, ...]
    box: int
    model_input: Floats  # What the model was fed, and what it returned.
    model_output: Floats
    margin: float


class Witnesses:
    """Keeps each goal's lowest point so far, and replays those that may break it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        goals = len(problem.case.goals)
        self.found: dict[int, Witness] = {}
        self.saw_non_finite = False
        self._lowest = np.full(goals, np.inf)
        self._lowest_at: list[tuple[Array, int]] = [((problem.lower[0] + problem.upper[0]) / 2, 0)] * goals
        self._inward: dict[int, tuple[Floats, Floats]] = {}

    def offer(self, points: Array, boxes: Ints, values: Array, goals: Bools) -> None:
        """Consider `points`, which lie in the region's `boxes` and give the margins `values`, for `goals`."""
        lowest, places = values.min(axis=1), values.argmin(axis=1)
        for goal in np.flatnonzero(lowest < self._lowest).tolist():
            self._lowest[goal] = lowest[goal]
            self._lowest_at[goal] = points[places[goal]].copy(), int(boxes[places[goal]])
        promising = np.flatnonzero(goals & (lowest <= _NEAR_ZERO))
        for goal in promising[np.argsort(lowest[promising])][:_REPLAYS_PER_OFFER].tolist():
            for place in np.argsort(values[goal])[:_REPLAYS_PER_GOAL].tolist():
                if goal not in self.found and values[goal, place] <= _NEAR_ZERO:
                    self.replay(points[place], int(boxes[place]))

    def replay_likeliest(self) -> Floats:
        """Replay centres, corners and the lowest points, since float32 can fail where the reals hold.

        Returns each requirement's lowest margin among them.
        """
        problem = self._problem
        points = [self._lowest_at[goal] for goal in np.argsort(self._lowest)[:_REPLAYS_PER_OFFER]]
        for box, (lower, upper) in enumerate(zip(problem.lower[:_REPLAYS_PER_OFFER], problem.upper, strict=False)):
            points += [((lower + upper) / 2, box), (lower, box), (upper, box)]
        problem.system.check_import(np.array([point for point, _ in points[:4]]))
        return np.asarray(np.min([self.replay(*point) for point in points], axis=0))

    def replay(self, point: Array, box: int) -> Floats:
        """Record the goals that fail near `point`. Returns the goals' margins there."""
        problem = self._problem
        fed, pinned = self._snap(point, box)
        output = problem.system.run(fed)
        offsets = problem.circuit.offsets.nearest
        rows, sizes = problem.on_outputs @ output + offsets, np.abs(problem.on_outputs) @ np.abs(output)
        if problem.on_inputs is not None:
            rows, sizes = rows + problem.on_inputs @ fed, sizes + np.abs(problem.on_inputs) @ np.abs(fed)
        if not (np.isfinite(fed).all() and np.isfinite(output).all() and (sizes < 1e300).all()):
            self.saw_non_finite = True
            return np.full(len(self._lowest), np.inf)
        values, at_least = problem.from_rows(np.stack([rows, rows - _NEAR_ZERO * sizes], axis=1)).T
        suspects = [goal for goal in np.flatnonzero(at_least <= 0).tolist() if goal not in self.found]
        if suspects:
            self._confirm(suspects, box, fed, pinned, output)
        return np.asarray(values)

    def _snap(self, point: Array, box: int) -> tuple[Floats, dict[int, Fraction]]:
        """The nearest input of the model's type in the box, and exact values for intervals that hold none."""
        limits, dtype = self._problem.boxes[box], self._problem.system.dtype
        if box not in self._inward:
            self._inward[box] = (
                limits.lower.round(dtype, up=True, strictly=limits.lower_open),
                limits.upper.round(dtype, up=False, strictly=limits.upper_open),
            )
        lower, upper = self._inward[box]
        fed = np.clip(point[self._problem.shared], lower, upper).astype(dtype).astype(np.float64)
        pinned = {}
        for axis in np.flatnonzero(lower > upper).tolist():
            pinned[axis] = middle = (limits.lower.exact(axis) + limits.upper.exact(axis)) / 2
            fed[axis] = float(dtype(float(middle)))
        return fed, pinned

    def _confirm(self, goals: list[int], box: int, fed: Floats, pinned: dict[int, Fraction], output: Floats) -> None:
        case, signature, replay = self._problem.case, self._problem.signature, self._problem.replay
        rounded = _declared(list(map(Fraction, fed.tolist())), signature.inputs)
        x = _declared([pinned.get(axis, Fraction(value)) for axis, value in enumerate(fed.tolist())], signature.inputs)
        y = _declared(list(map(Fraction, output.tolist())), signature.outputs)
        if max(map(abs, y)) > _LARGEST:
            self.saw_non_finite = True
            return
        if not (case.region.contains(x, box) and (replay is None or replay(fed, output))):
            return
        for goal in goals:
            formula = case.requirements[goal].formula
            if not (holds(formula, x, y) or (pinned and holds(formula, rounded, y))):
                margin = margins([formula], np.array([x], object), np.array([y], object)).item()
                self.found[goal] = Witness(x, y, box, fed, output, margin)


def _declared(values: list[Fraction], tensors: Sequence[Tensor]) -> tuple[Fraction, ...]:
    if not any(tensor.is_normalized for tensor in tensors):
        return tuple(values)
    return tuple(value * std + mean for value, (mean, std) in zip(values, scalings(tensors), strict=True))
