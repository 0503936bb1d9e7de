"""The points of one property's region at which the network comes closest to failing, tracked as it changes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from propc.compiler.evaluation import Evaluator
from propc.runtime.replay.problem import Problem
from propc.speclang.numbers import Array, Floats, Ints

_DESCENT_STEPS = 6
_FAR = 1e9


class Shortfall(NamedTuple):
    """By point, for its worst goal and in units of the outputs."""

    amounts: Floats  # How far its margin is below the target.
    on_outputs: Floats  # The margin's gradient.


class Pressure:
    """Points are columns over the inputs of all runs. `count` of them are trained on at a time."""

    def __init__(self, problem: Problem, evaluator: Evaluator, count: int, random: np.random.Generator) -> None:
        self.problem, self._evaluator, self._count, self._random = problem, evaluator, count, random
        circuit = problem.circuit
        on_outputs = circuit.entries.nearest * (circuit.entry_columns >= circuit.input_size)
        self._norms = np.sqrt(np.bincount(circuit.entry_rows, on_outputs**2, len(circuit.offsets)))[:, None]
        self.targets = np.zeros(len(problem.case.goals))
        self.weight = 0.0  # Of the squared shortfalls in the loss.
        self._kept, self._kept_boxes = np.zeros((circuit.input_size, 0), np.float32), np.zeros(0, np.int64)
        self.points = self._kept

    def fed(self, points: Array) -> Array:
        """The model's inputs, run after run."""
        return np.hstack([points[feed] for feed in self.problem.system.feeds])

    def _joined(self, outputs: Array) -> Array:
        orders = self.problem.system.orders
        return np.vstack([own[order] for own, order in zip(np.hsplit(outputs, len(orders)), orders, strict=True)])

    def _parted(self, on_outputs: Array) -> Array:
        orders = self.problem.system.orders
        parts = zip(np.vsplit(on_outputs, len(orders)), orders, strict=True)
        return np.hstack([own[np.argsort(order)] for own, order in parts])

    def _rows(self, points: Array, outputs: Array) -> Floats:
        """No weight moves a row over inputs alone, so it counts as plainly true or false."""
        rows = self.problem.rows.at(points, self._joined(outputs))
        return np.where(self._norms > 0, rows / np.maximum(self._norms, 1e-300), np.where(rows > 0, _FAR, -_FAR))

    def margins(self, points: Array) -> Floats:
        """Goals by points."""
        return self.problem.from_rows(self._rows(points, self._evaluator.outputs(self.fed(points))))

    def _worst(self, points: Array, outputs: Array) -> tuple[Floats, Array, Array]:
        rows, columns = self._rows(points, outputs), np.arange(points.shape[1])
        margins = self.problem.from_rows(rows)
        goals = (margins - self.targets[:, None]).argmin(axis=0)
        # A margin is always the value of one row.
        own, on_rows = margins[goals, columns], np.zeros(rows.shape)
        active = np.abs(rows - own).argmin(axis=0)
        is_movable = self._norms[active, 0] > 0
        on_rows[active, columns] = is_movable / np.maximum(self._norms[active, 0], 1e-300)
        on_inputs, on_outputs = self.problem.rows.gradients(on_rows)
        return np.where(is_movable, self.targets[goals] - own, -_FAR), on_inputs, self._parted(on_outputs)

    def shortfall(self, outputs: Array) -> Shortfall:
        """At `points`, from the model's outputs for `fed(points)`."""
        amounts, _, on_outputs = self._worst(self.points, outputs)
        return Shortfall(amounts, on_outputs)

    def remember(self, points: Array) -> None:
        self._kept = np.hstack([self._kept, points.astype(np.float32)])
        self._kept_boxes = np.append(self._kept_boxes, self.problem.nearest_boxes(points.T))

    def refresh(self) -> Floats:
        """Look for worse points, and choose those to train on. Returns each goal's lowest margin."""
        problem, random, count = self.problem, self._random, self._count
        boxes = random.integers(len(problem.lower), size=8 * count)
        lower, upper = problem.lower[boxes].T, problem.upper[boxes].T
        places = np.clip(random.uniform(-1, 1, lower.shape) * random.choice([1, 1, 1.3, 3], len(boxes)), -1, 1)
        fresh = ((lower + upper) / 2 + (upper - lower) / 2 * places).astype(np.float32)
        points, boxes = np.hstack([self._kept, fresh]), np.append(self._kept_boxes, boxes)
        margins = self.margins(points)
        starts = self._mixed(margins)
        moved = self._descended(points[:, starts], boxes[starts])
        points, boxes = np.hstack([points, moved]), np.append(boxes, boxes[starts])
        margins = np.hstack([margins, self.margins(moved)])
        self.points = points[:, self._mixed(margins)]
        # The lowest are kept, and some others too, or all would gather in one dip.
        order = np.argsort((margins - self.targets[:, None]).min(axis=0))
        kept = np.append(order[: 2 * count], random.permutation(order[2 * count : 10 * count])[: 6 * count])
        self._kept, self._kept_boxes = points[:, kept], boxes[kept]
        return np.asarray(margins.min(axis=1))

    def _mixed(self, margins: Floats) -> Ints:
        """The lowest points, and a sample of the others that fall short or nearly so."""
        excess, half = (margins - self.targets[:, None]).min(axis=0), self._count // 2
        order = np.argsort(excess)
        return np.append(order[:half], self._random.permutation(order[half : max(8 * half, (excess < 0).sum())])[:half])

    def _descended(self, points: Array, boxes: Ints) -> Array:
        problem, evaluator = self.problem, self._evaluator
        lower, upper = problem.lower[boxes].T, problem.upper[boxes].T
        least, most = (-1.0, -0.3) if problem.is_wide else (-3.0, -1.0)
        stride = (upper - lower) * 10 ** self._random.uniform(least, most, len(boxes))
        best, highest = points.copy(), np.full(len(boxes), -np.inf)
        for _ in range(_DESCENT_STEPS):
            outputs, values = evaluator.forward(self.fed(points))
            amounts, on_inputs, on_outputs = self._worst(points, outputs)
            is_better = amounts > highest
            best[:, is_better], highest = points[:, is_better], np.maximum(amounts, highest)
            feeds = problem.system.feeds
            for feed, part in zip(feeds, np.hsplit(evaluator.gradient(values, on_outputs), len(feeds)), strict=True):
                np.add.at(on_inputs, feed, part)
            stride *= np.where(is_better, 1.0, 0.4)
            points = np.clip(points - stride * np.sign(on_inputs), lower, upper).astype(np.float32)
        return best
