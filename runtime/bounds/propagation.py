"""IBP, CROWN-IBP, CROWN and alpha-CROWN in torch, differentiable in the weights.

The methods differ only in where the bounds on each ReLU's input and its lower slope come from. The
arithmetic is plain floating point.
"""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from propc.compiler import net
from propc.runtime.bounds import intervals, linear, relaxations
from propc.runtime.bounds.backward import Graph, Relaxed, Rows
from propc.runtime.bounds.inner import tightened
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.pairs import Pairs
from propc.runtime.bounds.relaxations import Lines, lowest
from propc.speclang.errors import PropcError

Method = Literal["IBP", "CROWN-IBP", "CROWN", "ALPHA-CROWN"]
METHODS: tuple[Method, ...] = ("IBP", "CROWN-IBP", "CROWN", "ALPHA-CROWN")

_SLOPE_RATE, _SLOPE_DECAY = 0.25, 0.97


def method_named(name: str) -> Method:
    for method in METHODS:
        if str(name).upper().replace("_", "-") == method:
            return method
    raise PropcError(f"there is no bound method `{name}`", hint=f"choose from {', '.join(METHODS)}")


def concretise(box: Interval, on_input: Tensor, offsets: Tensor) -> Tensor:
    """The lowest values [boxes, rows] of linear bounds [boxes, rows, inputs] on their boxes."""
    return offsets + lowest(on_input.flatten(0, 1), Pairs.grid(*offsets.shape), box).view(offsets.shape)


class Walk:
    """The bounds of one net on one batch of boxes.

    Its methods take rows by node, each `[1 or boxes, rows, elements]`, and give results by box and row.
    """

    def __init__(
        self, graph: Graph, weights: linear.Weights, box: Interval, method: Method, retention: float = 1
    ) -> None:
        self.relaxed, self.box, self.intervals = Relaxed(graph, weights), box, {0: box}
        self._count = len(box.centre)
        for place, node in enumerate(graph.nodes[1 : graph.last_kink + 1], 1):
            operands = [self.intervals[source] for source in net.sources(node)]
            if isinstance(node, net.Relu):
                self.intervals[place], lines = relaxations.relu(operands[0], method != "IBP", retention)
                if lines:
                    self.relaxed.bounds[place] = lines
            elif isinstance(node, net.Max):
                self.intervals[place], self.relaxed.bounds[place] = relaxations.maximum(operands[0], node.size)
            else:
                self.intervals[place] = intervals.through(node, weights, operands, self._count)
            if method in ("CROWN", "ALPHA-CROWN") and place in graph.loose:
                self.intervals[place] = tightened(self.relaxed, box, place, self.intervals[place])

    def _flat(self, rows: Rows) -> tuple[Rows, Pairs]:
        """The rows without their first axis, and each of them on each box that it is for."""
        sets, count = max(own.shape[:2] for own in rows.values())
        flat = {k: own[0] if sets == 1 else own.expand(sets, -1, -1).flatten(0, 1) for k, own in rows.items()}
        return flat, Pairs.grid(self._count, count, shares_rows=sets < self._count)

    def interval_bound(self, rows: Rows) -> Tensor:
        """From the intervals of the last ReLUs. Each row stays one linear function up to there."""
        flat, pairs = self._flat(rows)
        return self._on_intervals(*self.relaxed.through_affine(flat), pairs)

    def interval_lines(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The same as a linear bound: what reaches the input without passing a ReLU stays a function of it."""
        flat, pairs = self._flat(rows)
        stopped, offsets = self.relaxed.through_affine(flat)
        inputs = self.box.centre.shape[1]
        on_input = pairs.of_rows(stopped.pop(0)) if 0 in stopped else offsets.new_zeros(len(pairs), inputs)
        return on_input.reshape(self._count, -1, inputs), self._on_intervals(stopped, offsets, pairs)

    def _on_intervals(self, stopped: Rows, bound: Tensor, pairs: Pairs) -> Tensor:
        for place, own in stopped.items():
            interval = self.intervals[place]
            if pairs.rows is None:
                bound = bound + lowest(own, pairs, interval)
            else:
                bound = torch.addmm(torch.addmm(bound, interval.centre, own.T), interval.radius, own.abs().T, alpha=-1)
        return bound.view(self._count, -1) if pairs.rows is None else bound.expand(self._count, -1)

    def linear_bound(self, rows: Rows, floors: Mapping[int, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Rows on the input and offsets, which together are at most `rows` on each box."""
        on_input, offsets = self.relaxed.to_input(*self._flat(rows), floors)
        return on_input.reshape(self._count, -1, on_input.shape[1]), offsets.view(self._count, -1)

    def concrete(self, on_input: Tensor, offsets: Tensor) -> Tensor:
        """The lowest values of a linear bound."""
        return concretise(self.box, on_input, offsets)

    def optimised_floors(self, rows: Rows, steps: int) -> dict[int, Tensor]:
        """For each box and row, the lower slopes that gave the highest bound in `steps` of Adam."""
        pairs = self._flat(rows)[1]
        lines = {place: bound for place, bound in self.relaxed.bounds.items() if isinstance(bound, Lines)}
        best = {place: pairs.of_boxes(own.floor) for place, own in lines.items()}
        floors = {place: floor.clone().requires_grad_() for place, floor in best.items()}
        if not floors:
            return best
        optimiser = torch.optim.Adam(floors.values(), lr=_SLOPE_RATE, maximize=True)
        best_scores = self.box.centre.new_full((len(pairs),), -torch.inf)
        for _ in range(steps + 1):
            with torch.enable_grad():
                scores = self.concrete(*self.linear_bound(rows, floors)).flatten()
                gradients = torch.autograd.grad(scores.sum(), list(floors.values()), materialize_grads=True)
            is_better, best_scores = scores > best_scores, torch.fmax(scores.detach(), best_scores)
            for (place, floor), gradient in zip(floors.items(), gradients, strict=True):
                best[place] = torch.where(is_better[:, None], floor.detach(), best[place])
                floor.grad = gradient * (pairs.of_boxes(lines[place].intercept) > 0)
            optimiser.step()
            optimiser.param_groups[0]["lr"] *= _SLOPE_DECAY
            # Projected after the step: a clamp inside the walk has no gradient at 0 and 1, where slopes start.
            for floor in floors.values():
                floor.data.clamp_(0, 1)
        return best
