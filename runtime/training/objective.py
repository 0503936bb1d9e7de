"""The property term of a training run, and the upkeep of its cells."""

import numpy as np
from torch import Tensor

from propc.runtime.training.cells import Cells, Partition, Refinement
from propc.runtime.training.strategies import Strategy
from propc.runtime.training.views import Draw, View, sound_margins, without_autocast
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Floats


class Objective:
    def __init__(self, cells: Cells, strategy: Strategy, margin: float, batch_size: int) -> None:
        self.cells, self.strategy, self._margin, self.batch_size = cells, strategy, margin, batch_size

    def term(self, draws: list[Draw]) -> Tensor:
        """Each target's part is weighted by its share of the cells."""
        count, parts = sum(len(draw.lower) for draw in draws), []
        for draw in draws:
            placement = draw.target.placement
            with without_autocast(placement):
                part = self.strategy.term(View(draw, placement, for_loss=True), self._margin)
            parts.append(part if len(draws) == 1 else part * (len(draw.lower) / count))
        return sum(parts[1:], parts[0])

    def _lowest(self, draw: Draw) -> Floats:
        lowest: Floats = sound_margins(draw, self.strategy.diagnostic_method, self.batch_size).min(1)
        if not np.isfinite(lowest).all():
            raise PropcError("a bound is not finite", hint="lower the learning rate, or set `gradient_clip`")
        return lowest

    def lowest_margins(self) -> Floats:
        """By cell: a sound lower bound on its worst margin."""
        return np.concatenate(list(map(self._lowest, self.cells.every())))

    def refine(self, limits: Refinement) -> Floats:
        """One round of splitting. Returns the lowest margins afterwards."""
        lowest = self.lowest_margins()
        if isinstance(self.cells, Partition) and self.cells.refine(lowest, limits):
            return self.cells.updated(lowest, self._lowest)
        return lowest
