"""A batch of cells under the model's present weights: their bounds, and their margins at points."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from propc.compiler import net
from propc.compiler.capture.weights import Weight
from propc.runtime.bounds.backward import Rows
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.linear import Weights, evaluate
from propc.runtime.bounds.mixing import mixed_bounds
from propc.runtime.bounds.propagation import Method, Walk, concretise
from propc.runtime.bounds.regions import CellRegions
from propc.runtime.bounds.slopes import gradient_interval
from propc.runtime.training.draws import CellTensors, Draw
from propc.runtime.training.region_bounds import VACUOUS, RegionBounds
from propc.runtime.training.targets import Matrices, Placement
from propc.speclang.numbers import Array, Floats


class View:
    """`box` is around each cell's part of the region. So is `cells`, in the type and on the device of PGD's points.

    Margins `for_loss` take a guard as plainly true or false, so they may exceed those that the language defines.
    """

    def __init__(
        self,
        draw: Draw,
        placement: Placement | None = None,
        *,
        for_loss: bool = False,
        tensors: CellTensors | None = None,
        stored: Mapping[Weight, Tensor] | None = None,
    ) -> None:
        """`tensors` and `stored` take the place of the draw's and the modules' own, as a CUDA graph needs."""
        self.target, self.regions, self._for_loss = draw.target, draw.regions(), for_loss
        self._placement = placement or self.target.placement
        self._run_weights = self.target.run_weights(self._placement, stored)
        self.weights: Weights = net.product_weights(self._run_weights)
        self.draw = Draw(self.target, self.regions.lower, self.regions.upper, draw.members) if self.regions else draw
        lower, upper, self._members = tensors or self.draw.tensors(self._placement)
        self.box = self.cells = Interval(lower, upper)
        if self.regions:
            self.cells = Interval(torch.from_numpy(self.regions.lower), torch.from_numpy(self.regions.upper))

    def _interval(self, draw: Draw) -> Interval:
        lower, upper, _ = draw.tensors(self._placement)
        return Interval(lower, upper)

    @cached_property
    def _matrices(self) -> Matrices:
        """With a first axis of 1 or cells."""
        every = self.target.matrices(self._placement)
        if len(every.offsets) > 1:
            every = every._replace(offsets=every.offsets.index_select(0, self._members))
        if len(every.strict) == 1:
            return every
        cases = every.case_of.index_select(0, self._members)
        return every._replace(
            on_outputs=every.on_outputs.index_select(0, cases),
            on_inputs=None if every.on_inputs is None else every.on_inputs.index_select(0, cases),
            strict=every.strict.index_select(0, cases),
        )

    def _rows(self) -> Rows:
        rows, on_inputs = {len(self.target.graph.nodes) - 1: self._matrices.on_outputs}, self._matrices.on_inputs
        if on_inputs is not None:
            rows[0] = rows[0] + on_inputs if 0 in rows else on_inputs
        return rows

    def lower_margins(self, method: Method, retention: float = 1, box: Interval | None = None) -> Tensor:
        """Cells by goals, over each cell's part of the region, or that in `box`. They are sound if `retention` is 1."""
        target, matrices, regions, is_whole = self.target, self._matrices, self.regions, box is None
        if regions and box:
            regions = regions.within(box.lower.numpy(), box.upper.numpy())
            box = self._interval(Draw(target, regions.lower, regions.upper, self.draw.members))
        box = box or self.box
        if target.lirpa and retention == 1:
            rows = target.lirpa.row_bounds(box, matrices.on_outputs, method)
            if regions:
                return self._from_lines(regions, box, rows.new_zeros(*rows.shape, box.lower.shape[1]), rows)
            return matrices.goals(rows + matrices.offsets)  # type: ignore[no-any-return]
        walk = Walk(target.graph, self.weights, box, method, retention)
        if method != "IBP":
            margins = self._from_lines(regions, box, *walk.linear_bound(self._rows()))
        elif regions:
            margins = self._from_lines(regions, box, *walk.interval_lines(self._rows()))
        else:
            margins = matrices.goals(walk.interval_bound(self._rows()) + matrices.offsets)
        if method == "ALPHA-CROWN":
            with torch.no_grad():
                floors = walk.optimised_floors(self._rows(), target.engine.slope_steps)
            margins = torch.maximum(margins, self._from_lines(regions, box, *walk.linear_bound(self._rows(), floors)))
        return self._with_slopes(margins, method) if target.differences and is_whole else margins

    def _from_lines(self, regions: CellRegions | None, box: Interval, on_input: Tensor, offsets: Tensor) -> Tensor:
        """From linear bounds on what the rows read, without the spec's own offsets."""
        offsets = offsets + self._matrices.offsets
        if not regions:
            return self._on_box(box, on_input, offsets)
        bounds = RegionBounds(regions, box, on_input, offsets, self._on_box)
        margins = bounds.of_outputs(self._matrices.on_outputs)
        if self._for_loss or not regions.constraints.is_guard.any():
            return margins
        return torch.minimum(margins, bounds.of_margins())

    def _on_box(self, box: Interval, on_input: Tensor, offsets: Tensor) -> Tensor:
        matrices, clauses = self._matrices, self.target.clauses.rows
        if max(map(len, clauses)) == 1:
            return matrices.goals(concretise(box, on_input, offsets))  # type: ignore[no-any-return]
        mixed = mixed_bounds(box, on_input, offsets, clauses, matrices.on_outputs)
        return matrices.goals_by_clause(mixed)  # type: ignore[no-any-return]

    def _with_slopes(self, margins: Tensor, method: Method) -> Tensor:
        """Where two runs may be close, the model's slope bounds their difference far better."""
        differences = self.target.differences
        assert differences
        lower, upper, steps = differences.around(self.draw.lower, self.draw.upper)
        walk = Walk(
            self.target.single_graph,
            self._run_weights[0],
            self._interval(Draw(self.target, lower, upper, self.draw.members)),
            method,
        )
        slopes = gradient_interval(walk, margins.new_tensor(differences.rows))
        products = torch.stack([slopes.lower, slopes.upper])[:, None] * margins.new_tensor(steps)[:, :, None]
        bounds = products.flatten(0, 1).min(0).values.sum(2) + margins.new_tensor(differences.offsets)
        goals = torch.tensor(differences.goals, device=margins.device)
        return margins.index_copy(1, goals, torch.maximum(margins[:, goals], bounds))

    def relu_area(self, retention: float) -> Tensor:
        """By cell: the area between each ReLU and its chord, summed, from interval bounds."""
        walk = Walk(self.target.graph, self.weights, self.box, "IBP", retention)
        inputs = [walk.intervals[node.source] for node in self.target.graph.nodes if isinstance(node, net.Relu)]
        areas = sum(
            (((-i.lower).relu() * i.upper.relu()).sum(1) / 2 for i in inputs),
            self.box.lower.new_zeros(len(self.box.lower)),
        )
        return areas.masked_fill(self._tensor(self.regions.is_empty), 0) if self.regions else areas

    def into_region(self, points: Tensor) -> Tensor:
        """Near points of each cell's part of a constrained region. Points of a plain box stay as they are."""
        if not self.regions:
            return points
        whole = np.zeros(len(points), np.int64)
        return torch.from_numpy(self.regions.sample(points.numpy(), np.ones(points.shape), whole)[0])

    def at(self, points: Tensor, weights: Weights | None = None) -> tuple[Tensor, Tensor]:
        """The goals' margins at one point of the region for each cell, and whether any goal fails there."""
        matrices, regions = self._matrices, self.regions
        fed = points.to(self.box.lower) if regions else points
        rows = _rows_at(matrices, fed, evaluate(self.target.graph.nodes, weights or self.weights, fed))
        margins = matrices.goals(rows)
        if regions and regions.constraints.is_guard.any():
            guards = np.where(regions.truths(points.detach().numpy())[1], VACUOUS, -VACUOUS)
            places = self._tensor(np.flatnonzero(regions.constraints.is_guard))
            rows = rows.index_copy(1, places, rows.new_tensor(guards))
            guarded = matrices.goals(rows)
            # A goal that the inputs alone break keeps its own margin.
            margins = torch.where(guarded == -VACUOUS, margins, guarded)
        fails = ~matrices.goals(torch.where(matrices.strict, rows > 0, rows >= 0)).all(1)
        if not regions:
            return margins, fails
        is_empty = self._tensor(regions.is_empty)
        return margins.masked_fill(is_empty[:, None], VACUOUS), fails & ~is_empty

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._placement[1])

    def magnitudes(self) -> Tensor:
        """By cell: how large the terms of its bounds can be, which is what their rounding scales with."""
        own, sizes = self._matrices, {name: weight.abs() for name, weight in self.weights.items()}
        points = torch.maximum(self.box.lower.abs(), self.box.upper.abs())
        on_inputs = None if own.on_inputs is None else own.on_inputs.abs()
        own = own._replace(on_outputs=own.on_outputs.abs(), on_inputs=on_inputs, offsets=own.offsets.abs())
        return _rows_at(own, points, evaluate(self.target.graph.nodes, sizes, points)).amax(1)


def _rows_at(matrices: Matrices, points: Tensor, outputs: Tensor) -> Tensor:
    rows = matrices.offsets
    for matrix, values in ((matrices.on_outputs, outputs), (matrices.on_inputs, points)):
        if matrix is not None and len(matrix) == 1:
            rows = torch.addmm(rows, values, matrix[0].T)
        elif matrix is not None:
            rows = rows + (matrix @ values[:, :, None])[:, :, 0]
    return rows


def without_autocast(placement: Placement) -> AbstractContextManager[object]:
    device = placement[1].type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def sound_margins(draw: Draw, method: Method, batch_size: int, placement: Placement | None = None) -> Floats:
    """Cells by goals, without gradients, bounding `batch_size` cells at a time."""
    parts = []
    with torch.no_grad(), without_autocast(placement or draw.target.placement):
        for start in range(0, len(draw), batch_size):
            parts.append(View(draw.part(slice(start, start + batch_size)), placement).lower_margins(method))
    return torch.cat(parts).double().cpu().numpy()
