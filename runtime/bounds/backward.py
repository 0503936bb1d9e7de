"""The backward walk: passes rows of coefficients from later nodes to earlier ones."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from propc.compiler import net
from propc.runtime.bounds import linear
from propc.runtime.bounds.pairs import Pairs
from propc.runtime.bounds.relaxations import Ceiling, Lines, max_step, relu_step

Rows = dict[int, Tensor]  # By node: rows by elements. Their meaning is the sum over the nodes.


class Graph:
    """A net's nodes, and what the walk knows about them before it sees any weight."""

    def __init__(self, nodes: Sequence[net.Node]) -> None:
        self.nodes = [linear.piecewise_linear(node) for node in nodes]
        kinks = {place: node for place, node in enumerate(nodes) if isinstance(node, net.Relu | net.Max)}
        self.last_kink = max(kinks, default=0)
        self.widest = max(node.size for node in nodes)
        self.before_max = {node.source for node in kinks.values() if isinstance(node, net.Max)}
        mixings: list[int] = [0]
        for node in nodes[1:]:
            mixings.append(_mixings(node, mixings))
        # Intervals are exact until the inputs have been mixed twice.
        self.loose = {node.source for node in kinks.values() if mixings[node.source] > 1}
        # The coefficients that CROWN's inner bounds take for one box, if every neuron gets them.
        self.inner_entries = sum(2 * nodes[k].size * sum(node.size for node in nodes[:k]) for k in self.loose)
        readers = Counter(source for node in nodes for source in net.sources(node))
        # A layer that only a ReLU reads has its bias applied in that ReLU's step.
        self.private = {
            node.source for node in kinks.values() if isinstance(node, net.Relu) and readers[node.source] == 1
        }


def _mixings(node: net.Node, mixings: Sequence[int]) -> int:
    """How often the inputs were mixed on the way to `node`. A constant has -1."""
    varying = [mixings[source] for source in net.sources(node) if mixings[source] >= 0]
    if not varying:
        return -1
    if isinstance(node, net.Relu | net.Max) or varying[1:]:
        return 2
    repeats = isinstance(node, net.Index) and not varying[0] and len(np.unique(node.picks)) < node.size
    return varying[0] + (repeats or isinstance(node, net.Dense | net.Conv))


@dataclass(frozen=True, slots=True)
class Relaxed:
    """A net with linear bounds, on a batch of boxes, in place of each ReLU and maximum."""

    graph: Graph
    weights: linear.Weights
    bounds: dict[int, Lines | Ceiling] = field(default_factory=dict)

    def through_affine(self, rows: Rows) -> tuple[Rows, Tensor]:
        """Equal rows on the input and the nearest ReLUs and maxima, and their offsets. This needs no box."""
        return self._back(rows, None, {})

    def to_input(self, rows: Rows, pairs: Pairs, floors: Mapping[int, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """For each pair, a row on the input and an offset that are at most its row on its box."""
        rows, offsets = self.through_affine(rows)
        offsets = pairs.of_rows(offsets)
        if not (len(rows) == 1 and isinstance(self.bounds.get(max(rows)), Lines)):  # Only a ReLU takes shared rows.
            rows = {place: pairs.of_rows(own) for place, own in rows.items()}
            pairs = pairs.with_own_rows()
        if rows:
            rows, more = self._back(rows, pairs, floors or {})
            offsets = offsets + more
        return rows[0] if rows else offsets.new_zeros(len(pairs), self.graph.nodes[0].size), offsets

    def _back(self, rows: Rows, pairs: Pairs | None, floors: Mapping[int, Tensor]) -> tuple[Rows, Tensor]:
        nodes, first = self.graph.nodes, next(iter(rows.values()))
        rows, stopped, offsets, applied = dict(rows), {}, [], -1
        while rows:
            place = max(rows)
            node, own = nodes[place], rows.pop(place)
            if isinstance(node, net.Constant | net.Dense | net.Conv | net.Scale | net.Sum | net.Index):
                passed = [] if isinstance(node, net.Constant) else linear.transpose(nodes, node, self.weights, own)
                if place != applied and (bias := linear.bias(node, self.weights)) is not None:
                    offsets.append(own @ bias)
            elif isinstance(node, net.Input) or pairs is None:
                stopped[place] = own
                continue
            elif isinstance(bound := self.bounds[place], Ceiling):
                *passed, offset = max_step(own, pairs, bound)
                offsets.append(offset)
            else:
                takes_bias = node.source in self.graph.private and node.source > max(rows, default=0)
                bias = linear.bias(nodes[node.source], self.weights) if takes_bias else None
                applied = -1 if bias is None else node.source
                bias = own.new_zeros(node.size) if bias is None else bias
                *passed, offset = relu_step(own, pairs, bound, bias, floors.get(place))
                pairs = pairs.with_own_rows()
                offsets.append(offset)
            for source, part in zip(net.sources(node), passed, strict=True):
                rows[source] = rows[source] + part if source in rows else part
        return stopped, sum(offsets[1:], offsets[0]) if offsets else first.new_zeros(len(first))
