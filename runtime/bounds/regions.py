"""The part of each cell that lies in a constrained region: its bounding box, its points, and margins over it."""

import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from propc.runtime.bounds import disjunctive
from propc.runtime.bounds.constraints import Constraints
from propc.speclang.numbers import Bools, Floats, Ints

_PADDING = 2.0**-36  # A box around a point of a region without volume must not lose it to rounding.


class Minima(NamedTuple):
    bounds: Floats  # [cells, goals]. Infinite where no point of the region can break the goal.
    points: Floats  # [cells, goals, inputs]: where each bound is attained.
    weights: Floats  # [cells, goals, rows]: the convex weights of the rows that attain it. The floor has the rest.


class CellRegions:
    """Cell k is the box `lower[k]`, `upper[k]` of member `members[k]`, which is of case `cases[k]`.

    The attributes `lower` and `upper` [cells, inputs] are the cells clipped to the region. Where a method takes
    `parts` [cells], 0 is the whole region, and the others are the contexts of its guards.
    """

    def __init__(self, constraints: Constraints, cases: Ints, members: Ints, lower: Floats, upper: Floats) -> None:
        self.constraints, self._count = constraints, len(lower)
        self._entries = constraints.entries[cases]
        self._strict = constraints.strict[cases]
        self._offsets = constraints.offsets[members]
        self._magnitudes = _positive(np.maximum(np.abs(lower), np.abs(upper)))
        lower, upper = _with_level(lower, 0), _with_level(upper, 0)
        disjunctive.clip(constraints.program, self._without_objective, constraints.region_nodes, lower, upper)
        self.lower: Floats = lower[:, :-1].copy()
        self.upper: Floats = upper[:, :-1].copy()

    def within(self, lower: Floats, upper: Floats) -> CellRegions:
        """The part of each in another box, which must meet it."""
        smaller, padding = copy.copy(self), _PADDING * self._magnitudes
        vars(smaller).pop("is_empty", None)
        smaller.lower = np.clip(lower - padding, self.lower, self.upper)
        smaller.upper = np.clip(upper + padding, self.lower, self.upper)
        return smaller

    @cached_property
    def is_empty(self) -> Bools:
        """[cells]: true where the cell is shown to hold no point of the region."""
        return ~self.meets(1)[:, 0]

    def meets(self, parts: int) -> Bools:
        """[cells, parts]: false where the cell is shown to hold no point of that part."""
        meets = self.truths(self.lower / 2 + self.upper / 2)[0][:, :parts]
        for part in np.flatnonzero(~meets.all(axis=0)):
            meets[:, part] |= self.minimisers(np.zeros_like(self.lower), np.full(self._count, part))[1]
        return meets

    def truths(self, points: Floats) -> tuple[Bools, Bools]:
        """At a point for each cell: which parts it lies in [cells, parts], and which guards hold [cells, guards]."""
        own = self.constraints
        asked = np.append(own.part_nodes, own.guard_rows)
        found = disjunctive.truths(own.program, self._without_objective, own.input_nodes, asked, _with_level(points, 0))
        return found[:, : own.parts], ~found[:, own.parts :]

    def minimisers(self, slopes: Floats, parts: Ints | None = None) -> tuple[Floats, Bools]:
        """Points of the region [cells, inputs] at which `slopes @ x` is low, and which cells have one."""
        slopes = _finite(slopes)
        reach = 2 * _positive((np.abs(slopes) * self._magnitudes).sum(axis=1))
        bounds, points, _ = disjunctive.minimise(
            self.constraints.program,
            self._values(slopes, reach),
            np.arange(self._count),
            np.zeros(self._count, np.int64) if parts is None else parts,
            _with_level(self.lower, -reach),
            _with_level(self.upper, reach),
            True,
        )
        return points[:, :-1], bounds < np.inf

    def sample(self, points: Floats, slopes: Floats, parts: Ints) -> tuple[Floats, Ints]:
        """Points of the region near `points`, and the part of each, which is 0 where the one asked for is empty.

        Random `slopes` pick a random vertex. The result is the nearest point in the 1-norm, within the box that
        reaches from the given point to that vertex. There the distance is linear.
        """
        vertices, is_found = self.minimisers(slopes / _positive(self.upper - self.lower), parts)
        if not is_found.all():
            parts = np.where(is_found, parts, 0)
            vertices, _ = self.minimisers(slopes / _positive(self.upper - self.lower), parts)
        points = np.clip(points, self.lower, self.upper)
        between = self.within(np.minimum(points, vertices), np.maximum(points, vertices))
        # Unequal costs, or the first inputs would always be those that move.
        costs = np.sign(vertices - points) * (1 + np.abs(slopes)) / _positive(self.upper - self.lower)
        nearest, is_found = between.minimisers(costs, parts)
        is_inside = self.truths(points)[0][np.arange(self._count), parts]
        return np.where(is_inside[:, None], points, np.where(is_found[:, None], nearest, vertices)), parts

    def descend(self, points: Floats, slopes: Floats, reach: Floats, parts: Ints) -> Floats:
        """The best move of at most `reach` in each input that stays in the region. In a box it is PGD's sign step."""
        moved, is_found = self.within(points - reach, points + reach).minimisers(slopes, parts)
        return np.where(is_found[:, None], moved, points)

    def minima(self, slopes: Floats, offsets: Floats, floors: Floats, *, guards_have_margins: bool) -> Minima:
        """Each goal's lowest margin over the region, if its rows are `slopes @ x + offsets`.

        `slopes` is [cells, rows, inputs] and `offsets` [cells, rows]. No bound is below `floors` [cells, goals].
        A guard is plainly true or false, unless `guards_have_margins` like any other row.
        """
        own, goals = self.constraints, floors.shape[1]
        slopes, offsets, floors = _finite(slopes), _finite(offsets), _finite(floors)
        sizes = np.einsum("crx,cx->cr", np.abs(slopes), self._magnitudes) + np.abs(offsets)
        reach = 2 * _positive(np.maximum(sizes.max(axis=1), np.abs(floors).max(axis=1)))
        values = self._values(np.zeros_like(self.lower), reach)
        if guards_have_margins:
            values.entries[:, own.inputs + 1 + own.guard_levels] = 1
            values.strict[:, own.guard_rows] = False
        model_entries = _with_level(-slopes[:, ~own.is_guard], 1).reshape(self._count, -1)
        model_offsets = -offsets[:, ~own.is_guard]
        values = values._replace(
            entries=np.hstack([values.entries, model_entries]),
            offsets=np.ascontiguousarray(np.hstack([values.offsets, model_offsets])),
            strict=np.ascontiguousarray(np.hstack([values.strict, np.zeros(model_offsets.shape, np.bool_)])),
        )
        cells = np.repeat(np.arange(self._count), goals)
        roots = np.tile(own.parts + np.arange(goals), self._count)
        lower, upper = _with_level(self.lower[cells], floors.ravel()), _with_level(self.upper[cells], reach[cells])
        bounds, points, multipliers = disjunctive.minimise(own.program, values, cells, roots, lower, upper, False)
        weights = np.zeros((self._count, goals, len(own.is_guard)))
        weights[:, :, ~own.is_guard] = multipliers.reshape(self._count, goals, -1)
        return Minima(bounds.reshape(floors.shape), points[:, :-1].reshape(self._count, goals, -1), weights)

    @cached_property
    def _without_objective(self) -> disjunctive.Values:
        return self._values(np.zeros_like(self._magnitudes), np.ones(self._count))

    def _values(self, objective: Floats, reach: Floats) -> disjunctive.Values:
        """The numbers of all rows but the model's, which come last. The level stays within `reach` [cells]."""
        return disjunctive.Values(
            entries=np.hstack([_with_level(-objective, 1), self._entries]),
            offsets=np.hstack([np.zeros((self._count, 1)), self._offsets]),
            strict=np.hstack([np.zeros((self._count, 1), np.bool_), self._strict]),
            magnitudes=_with_level(self._magnitudes, reach),
        )


def _with_level(inputs: Floats, level: Floats | float) -> Floats:
    """With one more variable on the last axis."""
    result = np.empty((*inputs.shape[:-1], inputs.shape[-1] + 1))
    result[..., :-1] = inputs
    result[..., -1] = level
    return result


def _positive(sizes: Floats) -> Floats:
    return np.where(sizes > 1e-200, sizes, 1.0)


def _finite(numbers: Floats) -> Floats:
    """The search needs numbers. A caller that passes others must carry them into its own result."""
    return np.where(np.isfinite(numbers), numbers, 0).astype(np.float64)
