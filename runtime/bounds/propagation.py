"""IBP, CROWN-IBP and CROWN in torch: one differentiable backward walk over a `Net`.

The methods differ only in where the bounds on each ReLU's input come from. The arithmetic is plain
floating point, so these bounds guide training and diagnosis, and no verdict rests on them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, assert_never

import torch
from torch import Tensor

from propc.compiler import net
from propc.speclang.errors import PropcError

Method = Literal["IBP", "CROWN-IBP", "CROWN"]
METHODS: tuple[Method, ...] = ("IBP", "CROWN-IBP", "CROWN")


class Interval(NamedTuple):
    """Boxes by elements."""

    lower: Tensor
    upper: Tensor

    @property
    def centre(self) -> Tensor:
        return (self.lower + self.upper) / 2

    @property
    def radius(self) -> Tensor:
        return (self.upper - self.lower) / 2


def method_named(name: str) -> Method:
    for method in METHODS:
        if name.upper().replace("_", "-") == method:
            return method
    raise PropcError(f"there is no bound method `{name}`", hint=f"choose from {', '.join(METHODS)}")


def lower_bounds(
    network: net.Net,
    weights: Mapping[str, Tensor],
    box: Interval,
    on_outputs: Tensor,
    on_inputs: Tensor | None,
    method: Method,
) -> Tensor:
    """Boxes by rows: lower bounds on `on_outputs @ y + on_inputs @ x`, each row as one linear function."""
    walk = _Walk(network, weights, {0: box})
    for place, node in enumerate(network.nodes[1:], 1):
        if method != "CROWN":
            walk.intervals[place] = walk.interval(node)
        elif isinstance(node, net.Relu) and node.source not in walk.intervals:
            identity = torch.eye(node.size, dtype=box.lower.dtype, device=box.lower.device)
            lower, negated = walk.backward({node.source: torch.cat([identity, -identity])[None]}).chunk(2, 1)
            walk.intervals[node.source] = Interval(lower, -negated)
    rows = {len(network.nodes) - 1: on_outputs[None]}
    if on_inputs is not None:
        rows[0] = rows.get(0, 0) + on_inputs[None]
    return walk.backward(rows, through_relus=method != "IBP")


@dataclass(frozen=True, slots=True)
class _Walk:
    network: net.Net
    weights: Mapping[str, Tensor]
    intervals: dict[int, Interval]

    def _matrix(self, node: net.Dense) -> Tensor:
        """Inputs by outputs."""
        return self.weights[node.weight].T if node.transposed else self.weights[node.weight]

    def interval(self, node: net.Node) -> Interval:
        operands = [self.intervals[source] for source in net.sources(node)]
        match node:
            case net.Input():
                return self.intervals[0]
            case net.Constant():
                value = self.weights[node.weight].flatten().expand(len(self.intervals[0].lower), -1)
                return Interval(value, value)
            case net.Dense():
                matrix = self._matrix(node)
                centre, radius = _times(operands[0].centre, matrix), _times(operands[0].radius, matrix.abs())
                return Interval(centre - radius, centre + radius)
            case net.Scale():
                ends = [end * self.weights[node.weight] for end in operands[0]]
                return Interval(torch.minimum(*ends), torch.maximum(*ends))
            case net.Sum():
                return Interval(*(torch.stack(ends).sum(0) for ends in zip(*operands, strict=True)))
            case net.Index():
                return Interval(*(torch.cat(ends, 1)[:, node.picks] for ends in zip(*operands, strict=True)))
            case net.Relu():
                return Interval(*(end.relu() for end in operands[0]))
            case _:
                assert_never(node)

    def backward(self, rows: dict[int, Tensor], through_relus: bool = True) -> Tensor:
        """Lower bounds on the sum of each node's `rows` (1 or boxes, by rows, by elements) times its value."""
        box = self.intervals[0].lower
        bound = box.new_zeros(len(box), next(iter(rows.values())).shape[1])
        while rows:
            place = max(rows)
            node, row = self.network.nodes[place], rows.pop(place)
            if isinstance(node, net.Input) or (isinstance(node, net.Relu) and not through_relus):
                interval = self.intervals[place]
                bound = bound + _dot(row, interval.centre) - _dot(row.abs(), interval.radius)
                continue
            passed, offset = self._step(node, row)
            bound = bound + offset
            for source, part in zip(net.sources(node), passed, strict=True):
                rows[source] = rows[source] + part if source in rows else part
        return bound

    def _step(self, node: net.Node, row: Tensor) -> tuple[list[Tensor], Tensor | float]:
        """Rows on the node's sources and an offset, which together are at most `row` on the node."""
        match node:
            case net.Input():
                return [], 0.0
            case net.Constant():
                return [], row @ self.weights[node.weight].flatten()
            case net.Dense():
                return [_times(row, self._matrix(node).T)], 0.0
            case net.Scale():
                return [row * self.weights[node.weight]], 0.0
            case net.Sum():
                return [row] * len(node.sources), 0.0
            case net.Index():
                sizes = [self.network.nodes[source].size for source in node.sources]
                picks = torch.as_tensor(node.picks.copy(), device=row.device)
                joined = row.new_zeros(*row.shape[:2], sum(sizes)).index_add(2, picks, row)
                return list(torch.split(joined, sizes, 2)), 0.0
            case net.Relu():
                return _relu_step(row, self.intervals[node.source])
            case _:
                assert_never(node)


def _relu_step(row: Tensor, interval: Interval) -> tuple[list[Tensor], Tensor]:
    below, above = (-interval.lower).relu(), interval.upper.relu()
    width = below + above
    chord = above / torch.where(width > 0, width, 1)
    floor = (above > below).to(row.dtype)
    positive = row.relu()
    negative = row - positive
    return [positive * floor[:, None] + negative * chord[:, None]], _dot(negative, chord * below)


def _times(values: Tensor, matrix: Tensor) -> Tensor:
    return (values.reshape(*values.shape[:-1], -1, len(matrix)) @ matrix).flatten(-2)


def _dot(row: Tensor, values: Tensor) -> Tensor:
    return (row @ values[:, :, None])[:, :, 0]
