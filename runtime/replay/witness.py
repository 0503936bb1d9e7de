"""Turns promising points into counterexamples, on the user's own model and in exact arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from propc.compiler.boxes import Box
from propc.compiler.evaluation import exact_outputs
from propc.runtime.replay.problem import Problem
from propc.speclang.evaluation import holds, margins
from propc.speclang.numbers import Array, Bools, Floats, FloatType, Ints, parse_number
from propc.speclang.spec import Tensor, scalings

_REPLAYS_PER_GOAL = 3
_REPLAYS_PER_OFFER = 48
_NEAR_ZERO = 1e-6
_FLOAT64_ERROR = 1e-11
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
    pinned: Mapping[int, Fraction]  # The inputs that no float can stand for, in the model's numbers.
    nearest_x: Floats  # Reports show these, and converting the fractions of an image takes long.


class Witnesses:
    """Keeps each goal's lowest point so far, and replays those that may break it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        goals = len(problem.case.goals)
        self.found: dict[int, Witness] = {}
        self.saw_non_finite = False
        self.lowest = np.full(goals, np.inf)
        self.lowest_at: list[tuple[Array, int]] = [((problem.lower[0] + problem.upper[0]) / 2, 0)] * goals
        self._inward: dict[int, _Inward] = {}

    def unbroken(self, goals: Bools) -> Bools:
        """Those of `goals` that have no witness yet."""
        remaining = goals.copy()
        remaining[list(self.found)] = False
        return remaining

    def offer(self, points: Array, boxes: Ints, values: Array, goals: Bools) -> None:
        """Consider `points`, which lie in the region's `boxes` and give the margins `values`, for `goals`."""
        lowest, places = values.min(axis=1), values.argmin(axis=1)
        for goal in np.flatnonzero(lowest < self.lowest).tolist():
            self.lowest[goal] = lowest[goal]
            self.lowest_at[goal] = points[places[goal]].copy(), int(boxes[places[goal]])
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
        points = [self.lowest_at[goal] for goal in np.argsort(self.lowest)[:_REPLAYS_PER_OFFER]]
        for box, (lower, upper) in enumerate(zip(problem.lower[:_REPLAYS_PER_OFFER], problem.upper, strict=False)):
            points += [((lower + upper) / 2, box), (lower, box), (upper, box)]
        if not problem.no_rule:
            problem.system.check_import(np.array([point for point, _ in points[:4]]))
        return np.asarray(np.min([self.replay(*point) for point in points], axis=0))

    def replay(self, point: Array, box: int) -> Floats:
        """Record the goals that fail near `point`. Returns the goals' margins there."""
        problem = self._problem
        if box not in self._inward:
            self._inward[box] = _Inward.of(problem.boxes[box], problem.system.dtype)
        inward = self._inward[box]
        fed = np.clip(point[problem.shared], inward.lower, inward.upper).astype(problem.system.dtype).astype(np.float64)
        output = problem.system.run(fed)
        rows, sizes = problem.rows.at(fed[:, None], output[:, None]), problem.rows.sizes(fed[:, None], output[:, None])
        if not (np.isfinite(fed).all() and np.isfinite(output).all() and (sizes < 1e300).all()):
            self.saw_non_finite = True
            return np.full(len(self.lowest), np.inf)
        values, at_least = problem.from_rows(np.hstack([rows, rows - _NEAR_ZERO * sizes])).T
        suspects = [goal for goal in np.flatnonzero(at_least <= 0).tolist() if goal not in self.found]
        if suspects:
            self._confirm(suspects, box, fed, output)
        return np.asarray(values)

    def _confirm(self, goals: list[int], box: int, fed: Floats, output: Floats) -> None:
        case, signature, replay = self._problem.case, self._problem.signature, self._problem.replay
        limits, pinned = self._problem.boxes[box], self._inward[box].pinned
        rounded = _Declared(lambda axis: Fraction(fed[axis]), signature.inputs)
        x = _Declared(lambda axis: _middle(limits, axis) if pinned[axis] else Fraction(fed[axis]), signature.inputs)
        y = _Declared(lambda axis: Fraction(output[axis]), signature.outputs)
        formulas = {goal: case.requirements[goal].formula for goal in goals}
        broken = [
            goal for goal, f in formulas.items() if not (holds(f, x, y) or (pinned.any() and holds(f, rounded, y)))
        ]
        if broken and pinned.any() and self._problem.is_real:
            point = [_middle(limits, axis) if pinned[axis] else Fraction(fed[axis]) for axis in range(len(fed))]
            broken = self._broken_over_the_reals(broken, point, output)
        if not broken:
            return
        whole_x, whole_y = tuple(x), tuple(y)
        if max(map(abs, whole_y)) > _LARGEST:
            self.saw_non_finite = True
        elif self._contains(whole_x, fed, box) and (replay is None or replay(fed, output)):
            found = margins(
                [formulas[goal] for goal in broken], np.array([whole_x], object), np.array([whole_y], object)
            )
            exact = {axis: _middle(limits, axis) for axis in np.flatnonzero(pinned).tolist()}
            is_as_fed = not exact and not any(tensor.is_normalized for tensor in signature.inputs)
            nearest_x = fed.copy() if is_as_fed else np.array(whole_x, np.float64)
            for goal, margin in zip(broken, found[0].tolist(), strict=True):
                self.found[goal] = Witness(whole_x, whole_y, box, fed, output, margin, exact, nearest_x)

    def _broken_over_the_reals(self, goals: list[int], point: list[Fraction], output: Floats) -> list[int]:
        """The model was fed the floats nearest to `point`, and that rounding alone must not break a real goal."""
        problem, inputs = self._problem, np.array(point, np.float64)[:, None]
        if problem.no_rule:
            outputs, tolerance = output[:, None], _NEAR_ZERO
        else:
            outputs, tolerance = problem.system.evaluator.forward(inputs)[0], _FLOAT64_ERROR
        rows, error = problem.rows.at(inputs, outputs), tolerance * problem.rows.sizes(inputs, outputs)
        at_least, at_most = problem.from_rows(np.hstack([rows - error, rows + error])).T
        broken = [goal for goal in goals if at_most[goal] < 0]
        ties = [goal for goal in goals if at_least[goal] <= 0 <= at_most[goal]]
        exact = exact_outputs(problem.system.net, point) if ties and not problem.no_rule else None
        if exact is None:
            return broken
        x = _Declared(point.__getitem__, problem.signature.inputs)
        y = _Declared(exact.__getitem__, problem.signature.outputs)
        return broken + [goal for goal in ties if not holds(problem.case.requirements[goal].formula, x, y)]

    def _contains(self, x: Sequence[Fraction], fed: Floats, box: int) -> bool:
        region, limits = self._problem.case.region, self._problem.boxes[box]
        if region.shared is not None or limits is not region.boxes[box]:
            return region.contains(x, box)
        # Rounding keeps order, so floats settle all but ties. A pinned input takes the one value that it may have.
        is_inside = (limits.lower.nearest < fed) & (fed < limits.upper.nearest)
        is_point = (limits.lower.text == limits.upper.text) & ~(limits.lower_open | limits.upper_open)
        doubtful = np.flatnonzero(~np.where(self._inward[box].pinned, is_point, is_inside))
        return limits.take(doubtful).contains([x[axis] for axis in doubtful.tolist()]) and holds(
            region.condition, x, []
        )


@dataclass(frozen=True, slots=True)
class _Inward:
    """A box's first and last inputs of the model's type. An interval that holds none is pinned to the nearest."""

    lower: Floats
    upper: Floats
    pinned: Bools

    @staticmethod
    def of(limits: Box, dtype: FloatType) -> _Inward:
        lower = limits.lower.round(dtype, up=True, strictly=limits.lower_open)
        upper = limits.upper.round(dtype, up=False, strictly=limits.upper_open)
        pinned = lower > upper
        lower[pinned] = limits.lower[pinned].round_to_nearest(dtype)
        for axis in np.flatnonzero(pinned & (limits.lower.text != limits.upper.text)).tolist():
            lower[axis] = dtype(float(_middle(limits, axis)))
        return _Inward(lower, np.where(pinned, lower, upper), pinned)


def _middle(limits: Box, axis: int) -> Fraction:
    return _between(limits.lower.text[axis], limits.upper.text[axis])


@lru_cache(maxsize=1024)  # The pixels of an image have few different values.
def _between(lower: str, upper: str) -> Fraction:
    return (parse_number(lower) + parse_number(upper)) / 2


class _Declared(Sequence[Fraction]):
    """Exact values in declared units, each worked out only when it is read."""

    def __init__(self, value: Callable[[int], Fraction], tensors: Sequence[Tensor]) -> None:
        self._value, self._size = value, sum(tensor.size for tensor in tensors)
        self._scalings = scalings(tensors) if any(tensor.is_normalized for tensor in tensors) else None

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, axis: Any) -> Any:
        value = self._value(axis)  # Past the end, this raises the `IndexError` that ends an iteration.
        return value * self._scalings[axis][1] + self._scalings[axis][0] if self._scalings else value
