"""A batch of cells, as arrays and as tensors."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from propc.runtime.bounds.regions import CellRegions
from propc.runtime.training.targets import Placement, Target
from propc.speclang.numbers import Floats, Ints, outward

_MOST_KEPT_ON_DEVICE = 1 << 27  # Inputs of all cells. More than this stay on the CPU, and only a batch is moved.


class CellTensors(NamedTuple):
    lower: Tensor  # Cells by inputs, rounded outward.
    upper: Tensor
    members: Tensor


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
            arrays = *ends, self.members
            self._tensors[placement] = CellTensors._make(torch.from_numpy(array).to(device) for array in arrays)
        return self._tensors[placement]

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

    def tensors(self, placement: Placement) -> CellTensors:
        dtype, device = placement
        home = device if self._whole.lower.size <= _MOST_KEPT_ON_DEVICE else torch.device("cpu")
        chosen = torch.from_numpy(self._chosen).to(home, non_blocking=True)
        return CellTensors._make(own.index_select(0, chosen).to(device) for own in self._whole.tensors((dtype, home)))
