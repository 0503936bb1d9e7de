"""A batch of cells, as arrays and as tensors."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.regions import CellRegions
from propc.runtime.training.targets import Placement, Target
from propc.speclang.numbers import Floats, Ints, outward

_MOST_KEPT_ON_DEVICE = 1 << 27  # Inputs of all cells. More than this stay on the CPU, and only a batch is moved.


class CellTensors(NamedTuple):
    ends: Tensor  # [cells, 2, inputs]: the lower and the upper ends, rounded outward.
    members: Tensor | None = None  # None if the target has just one.

    @property
    def box(self) -> Interval:
        return Interval(*self.ends.unbind(1))


class Draw:
    """Cells of one target, and the place of each one's member."""

    def __init__(self, target: Target, lower: Floats, upper: Floats, members: Ints) -> None:
        self.target = target
        self.lower = lower
        self.upper = upper
        self.members = members
        self._tensors: dict[Placement, CellTensors] = {}

    def __len__(self) -> int:
        return len(self.members)

    def part(self, chosen: Ints | slice) -> Draw:
        return _Part(self, np.arange(*chosen.indices(len(self))) if isinstance(chosen, slice) else chosen)

    def tensors(self, placement: Placement) -> CellTensors:
        """They are rounded and moved once, for all the parts of a draw."""
        if placement not in self._tensors:
            dtype, device = placement
            ends = outward(self.lower, self.upper) if dtype == torch.float32 else (self.lower, self.upper)
            members = torch.from_numpy(self.members).to(device) if len(self.target.members) > 1 else None
            self._tensors[placement] = CellTensors(torch.from_numpy(np.stack(ends, 1)).to(device), members)
        return self._tensors[placement]

    def write_to(self, tensors: CellTensors) -> None:
        """Fills tensors that have the shapes of its own."""
        for target, source in zip(tensors, self.tensors((tensors.ends.dtype, tensors.ends.device)), strict=True):
            if target is not None and source is not None:
                target.copy_(source)

    def regions(self) -> CellRegions | None:
        """The cells' parts of the region, or None if the target is about whole boxes."""
        if not (constraints := self.target.constraints):
            return None
        return CellRegions(constraints, self.target.case_of[self.members], self.members, self.lower, self.upper)


class _Part(Draw):
    """It copies no array until that is read."""

    def __init__(self, whole: Draw, chosen: Ints) -> None:
        self.target = whole.target
        self.members = whole.members[chosen]
        self._whole = whole
        self._chosen = chosen

    @cached_property
    def lower(self) -> Floats:  # type: ignore[override]
        return self._whole.lower[self._chosen]

    @cached_property
    def upper(self) -> Floats:  # type: ignore[override]
        return self._whole.upper[self._chosen]

    def part(self, chosen: Ints | slice) -> Draw:
        return _Part(self._whole, self._chosen[chosen])

    @property
    def _stays_on_cpu(self) -> bool:
        return self._whole.lower.size > _MOST_KEPT_ON_DEVICE

    def tensors(self, placement: Placement) -> CellTensors:
        dtype, device = placement
        ends, members = self._whole.tensors((dtype, torch.device("cpu") if self._stays_on_cpu else device))
        chosen = torch.from_numpy(self._chosen).to(ends.device)
        members = None if members is None else members.index_select(0, chosen).to(device)
        return CellTensors(ends.index_select(0, chosen).to(device), members)

    def write_to(self, tensors: CellTensors) -> None:
        if self._stays_on_cpu:
            super().write_to(tensors)
            return
        ends, members = self._whole.tensors((tensors.ends.dtype, tensors.ends.device))
        chosen = torch.from_numpy(self._chosen).to(ends.device, non_blocking=True)
        torch.index_select(ends, 0, chosen, out=tensors.ends)
        if members is not None:
            torch.index_select(members, 0, chosen, out=tensors.members)
