"""The property term of a training run, and the upkeep of its cells."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from propc.runtime.training.cells import Cells, Partition, Refinement
from propc.runtime.training.cuda_graphs import CudaGraphs
from propc.runtime.training.draws import CellTensors, Draw
from propc.runtime.training.strategies import Strategy
from propc.runtime.training.targets import Placement, Target
from propc.runtime.training.views import View, sound_margins, without_autocast
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Floats


class Objective:
    def __init__(self, cells: Cells, strategy: Strategy, margin: float, batch_size: int) -> None:
        self.cells, self.strategy, self._margin, self.batch_size = cells, strategy, margin, batch_size
        self.graphs = defaultdict[Target, CudaGraphs](CudaGraphs)

    def term(self, draws: list[Draw]) -> Tensor:
        """Each target's part is weighted by its share of the cells."""
        count, parts = sum(map(len, draws)), []
        for draw in draws:
            placement = draw.target.placement
            with without_autocast(placement):
                part = self._term_of(draw, placement)
            parts.append(part if len(draws) == 1 else part * (len(draw) / count))
        return sum(parts[1:], parts[0])

    def _term_of(self, draw: Draw, placement: Placement) -> Tensor:
        target = draw.target
        reads_arrays = target.constraints or target.differences or target.lirpa  # These work on the CPU too.
        steps_adam = self.strategy.diagnostic_method == "ALPHA-CROWN"  # Torch refuses to record Adam's steps.
        if placement[1].type != "cuda" or reads_arrays or steps_adam:
            self.graphs.pop(target, None)
            return self.strategy.term(View(draw, placement, for_loss=True), self._margin)
        stored = target.stored()

        def term(batch: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
            stand_ins = dict(zip(stored, parameters, strict=True))
            view = View(draw, placement, for_loss=True, tensors=CellTensors(*batch), stored=stand_ins)
            return self.strategy.term(view, self._margin)

        return self.graphs[target].call(term, draw.tensors(placement), list(stored.values()))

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
