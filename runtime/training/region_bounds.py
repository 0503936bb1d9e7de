"""The goals' margins over a constrained region, differentiable in the linear bounds of their rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.mixing import gradient_only, leading_gradient
from propc.runtime.bounds.propagation import concretise
from propc.runtime.bounds.regions import CellRegions, Minima
from propc.speclang.numbers import Array

# The margin where nothing can fail. It stands for infinity, which JSON lacks and whose gradients are NaN.
VACUOUS = 1e30

BoxBound = Callable[[Interval, Tensor, Tensor], Tensor]


class RegionBounds:
    """The rows are at least `slopes @ x + offsets` on `box`, with shapes [cells, rows, inputs] and [cells, rows].

    `on_box` bounds the goals on a whole box from such rows. Results are [cells, goals].
    """

    def __init__(self, regions: CellRegions, box: Interval, slopes: Tensor, offsets: Tensor, on_box: BoxBound) -> None:
        self._regions, self._box, self._slopes, self._offsets, self._on_box = regions, box, slopes, offsets, on_box
        self._box_bounds = on_box(box, slopes, offsets)

    def of_margins(self) -> Tensor:
        """Bounds on the margins as the language defines them, in which a guard counts with its own margin."""
        minima = self._minima(self._box_bounds, guards_have_margins=True)
        return self._differentiable(minima, self._box_bounds)

    def of_outputs(self, on_outputs: Tensor) -> Tensor:
        """Bounds on the margins where the guards leave it to the model. `on_outputs` is [1 or cells, rows, outputs]."""
        floors = self._guarded_floors() if self._regions.constraints.is_guard.any() else self._box_bounds
        minima = self._minima(floors, guards_have_margins=False)
        bounds = self._differentiable(minima, floors)
        return leading_gradient(bounds, minima.weights, on_outputs, self._box, self._slopes, self._offsets)

    def _guarded_floors(self) -> Tensor:
        """On the whole box, with every guard taken as false."""
        is_guard = torch.from_numpy(self._regions.constraints.is_guard).to(self._offsets.device)
        floors = self._on_box(self._box, self._slopes, self._offsets.masked_fill(is_guard, -VACUOUS))
        # Where that alone breaks a goal, its margin is still that of one of its rows.
        reads = torch.from_numpy(self._regions.constraints.reads).to(is_guard.device) & ~is_guard
        rows = concretise(self._box, self._slopes, self._offsets)
        lowest_rows = torch.where(reads, rows[:, None], VACUOUS).min(2).values
        return torch.where(floors < -VACUOUS / 2, torch.minimum(lowest_rows, self._box_bounds), floors)

    def _minima(self, floors: Tensor, *, guards_have_margins: bool) -> Minima:
        arrays = map(_array, (self._slopes, self._offsets, floors))
        return self._regions.minima(*arrays, guards_have_margins=guards_have_margins)

    def _differentiable(self, minima: Minima, floors: Tensor) -> Tensor:
        """By Danskin's theorem, a minimum has the gradient of the Lagrangian at its minimiser and multipliers."""
        bounds = np.minimum(minima.bounds, VACUOUS)
        value, points, weights = (floors.new_tensor(array) for array in (bounds, minima.points, minima.weights))
        rows = points @ self._slopes.mT + self._offsets[:, None]  # [cells, goals, rows]
        lagrangian = (weights * rows).sum(2) + (1 - weights.sum(2)) * floors
        return value + gradient_only(lagrangian * (value < VACUOUS))


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()
