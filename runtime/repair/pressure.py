"""The points of one property's region at which the network comes closest to failing, tracked as it changes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.evaluation import Evaluator
from propc.compiler.system import Models
from propc.runtime.bounds.constraints import Circuits, Constraints, without_condition
from propc.runtime.replay.problem import Problem
from propc.speclang.numbers import Array, Floats, Ints

if TYPE_CHECKING:
    from propc.runtime.bounds.regions import CellRegions

_DESCENT_STEPS = 6
_FAR = 1e9


class Shortfall(NamedTuple):
    """By point, for its worst goal and in units of the outputs."""

    amounts: Floats  # How far its margin is below the target.
    on_outputs: Floats  # The margin's gradient.


class Pressure:
    """Points are columns over the inputs of all runs. `count` of them are trained on at a time.

    The goals of `problem` are the requirements alone. In a constrained region the points are float64, and are drawn
    and moved within it, since it may have no volume.
    """

    def __init__(
        self,
        spec: CompiledSpec,
        prop: CompiledProperty,
        models: Models,
        evaluator: Evaluator,
        count: int,
        random: np.random.Generator,
    ) -> None:
        self.problem = problem = Problem(spec, without_condition(prop), models)
        self._evaluator, self._count, self._random = evaluator, count, random
        circuits = Circuits.of(prop)
        self._constraints = Constraints([circuits]) if circuits.region else None
        self._boxes = np.arange(len(problem.lower))  # Those that hold a point of the region.
        if (regions := self._regions(self._boxes)) and not regions.is_empty.all():
            self._boxes = self._boxes[~regions.is_empty]
        circuit = problem.circuit
        on_outputs = circuit.entries.nearest * (circuit.entry_columns >= circuit.input_size)
        self._norms = np.sqrt(np.bincount(circuit.entry_rows, on_outputs**2, len(circuit.offsets)))[:, None]
        self.targets = np.zeros(len(problem.case.goals))
        self.weight = 0.0  # Of the squared shortfalls in the loss.
        self._kept, self._kept_boxes = np.zeros((circuit.input_size, 0), np.float32), np.zeros(0, np.int64)
        self.points = self._kept
        self._point_regions: CellRegions | None = None

    def fed(self, points: Array) -> Array:
        """The model's inputs, run after run."""
        return np.hstack([points[feed] for feed in self.problem.system.feeds], dtype=np.float32)

    def _regions(self, boxes: Ints) -> CellRegions | None:
        if not self._constraints:
            return None
        from propc.runtime.bounds.regions import CellRegions  # Plain boxes need not wait for numba.

        only = np.zeros(len(boxes), np.int64)
        return CellRegions(self._constraints, only, only, self.problem.lower[boxes], self.problem.upper[boxes])

    def _into_region(self, points: Array, boxes: Ints, *, in_any_context: bool) -> Array:
        """Near points of the region. With `in_any_context`, each goes where a random one of the guards applies."""
        if not (regions := self._regions(boxes)):
            return points.astype(np.float32)
        parts = self._random.integers(regions.constraints.parts if in_any_context else 1, size=len(boxes))
        return regions.sample(points.T, self._random.normal(size=points.T.shape), parts)[0].T

    def _joined(self, outputs: Array) -> Array:
        orders = self.problem.system.orders
        return np.vstack([own[order] for own, order in zip(np.hsplit(outputs, len(orders)), orders, strict=True)])

    def _parted(self, on_outputs: Array) -> Array:
        orders = self.problem.system.orders
        parts = zip(np.vsplit(on_outputs, len(orders)), orders, strict=True)
        return np.hstack([own[np.argsort(order)] for own, order in parts])

    def _rows(self, points: Array, outputs: Array, regions: CellRegions | None) -> Floats:
        """No weight moves a row over inputs alone, so it counts as plainly true or false."""
        rows = self.problem.rows.at(points, self._joined(outputs))
        holds, is_inside = rows > 0, np.ones(points.shape[1], np.bool_)
        if regions:
            parts, guards = regions.truths(points.T)
            holds[regions.constraints.is_guard] = guards.T
            is_inside = parts[:, 0]
        rows = np.where(self._norms > 0, rows / np.maximum(self._norms, 1e-300), np.where(holds, _FAR, -_FAR))
        return np.where(is_inside, rows, _FAR)

    def margins(self, points: Array, boxes: Ints) -> Floats:
        """Goals by points."""
        outputs = self._evaluator.outputs(self.fed(points))
        return self.problem.from_rows(self._rows(points, outputs, self._regions(boxes)))

    def _worst(self, points: Array, outputs: Array, regions: CellRegions | None) -> tuple[Floats, Array, Array]:
        rows, columns = self._rows(points, outputs, regions), np.arange(points.shape[1])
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
        amounts, _, on_outputs = self._worst(self.points, outputs, self._point_regions)
        return Shortfall(amounts, on_outputs)

    def remember(self, points: Array) -> None:
        boxes = self.problem.nearest_boxes(points.T)
        self._kept = np.hstack([self._kept, self._into_region(points, boxes, in_any_context=False)])
        self._kept_boxes = np.append(self._kept_boxes, boxes)

    def refresh(self) -> Floats:
        """Look for worse points, and choose those to train on. Returns each goal's lowest margin."""
        problem, random, count = self.problem, self._random, self._count
        boxes = self._boxes[random.integers(len(self._boxes), size=8 * count)]
        lower, upper = problem.lower[boxes].T, problem.upper[boxes].T
        places = np.clip(random.uniform(-1, 1, lower.shape) * random.choice([1, 1, 1.3, 3], len(boxes)), -1, 1)
        fresh = self._into_region((lower + upper) / 2 + (upper - lower) / 2 * places, boxes, in_any_context=True)
        points, boxes = np.hstack([self._kept, fresh]), np.append(self._kept_boxes, boxes)
        margins = self.margins(points, boxes)
        starts = self._mixed(margins)
        moved = self._descended(points[:, starts], boxes[starts])
        margins = np.hstack([margins, self.margins(moved, boxes[starts])])
        points, boxes = np.hstack([points, moved]), np.append(boxes, boxes[starts])
        chosen = self._mixed(margins)
        self.points, self._point_regions = points[:, chosen], self._regions(boxes[chosen])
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
        parts = np.zeros(len(boxes), np.int64)
        if regions := self._regions(boxes):
            # Each point stays in one of the guards' contexts that it starts in, or else in the whole region.
            priorities = self._random.random((len(boxes), regions.constraints.parts))
            priorities[:, 0] = 0
            parts = (regions.truths(points.T)[0] * priorities).argmax(axis=1)
        for _ in range(_DESCENT_STEPS):
            outputs, values = evaluator.forward(self.fed(points))
            amounts, on_inputs, on_outputs = self._worst(points, outputs, regions)
            is_better = amounts > highest
            best[:, is_better], highest = points[:, is_better], np.maximum(amounts, highest)
            feeds = problem.system.feeds
            for feed, part in zip(feeds, np.hsplit(evaluator.gradient(values, on_outputs), len(feeds)), strict=True):
                np.add.at(on_inputs, feed, part)
            stride *= np.where(is_better, 1.0, 0.4)
            if regions:
                points = regions.descend(points.T, on_inputs.T, stride.T, parts).T
            else:
                points = np.clip(points - stride * np.sign(on_inputs), lower, upper).astype(np.float32)
        return best
