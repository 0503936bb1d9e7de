"""Builds `Net` nodes from arrays of element numbers, each of which stands for one value of one node."""

import math
from collections.abc import Sequence

import numpy as np

from propc.compiler import net
from propc.compiler.capture.weights import Literal, Moved, Weight
from propc.speclang.numbers import Ints


class Builder:
    def __init__(self) -> None:
        self.nodes: list[net.Node] = []
        self._weights: dict[str, Weight] = {}
        self._starts = [0]

    def add(self, node: net.Node, shape: Sequence[int]) -> Ints:
        self.nodes.append(node)
        self._starts.append(self._starts[-1] + node.size)
        return np.arange(*self._starts[-2:]).reshape(shape)

    def node(self, numbers: Ints) -> int:
        """A node that holds just these elements, in order."""
        flat, starts = numbers.ravel(), np.array(self._starts)
        if flat.min() < 0:
            raise NotImplementedError("it reads an element that has no value")
        owners = np.searchsorted(starts, flat, side="right") - 1
        sources, which = np.unique(owners, return_inverse=True)
        sizes = np.diff(starts)[sources]
        picks = flat - starts[owners] + (np.cumsum(sizes) - sizes)[which]
        if len(sources) == 1 and np.array_equal(picks, np.arange(sizes[0])):
            return int(sources[0])
        self.add(net.Index(len(picks), tuple(sources.tolist()), picks), flat.shape)
        return len(self.nodes) - 1

    def weight(self, weight: Weight) -> str:
        name = f"weight_{len(self._weights)}"
        self._weights[name] = weight
        return name

    def constant(self, weight: Weight) -> Ints:
        size = math.prod(weight.shape)
        if not size:
            return np.zeros(weight.shape, np.int64)
        return self.add(net.Constant(size, self.weight(weight)), weight.shape)

    def number(self, value: float) -> Ints:
        return self.constant(Literal.of(value))

    def sum(self, *terms: Ints) -> Ints:
        terms = np.broadcast_arrays(*terms)
        return self.add(net.Sum(terms[0].size, tuple(map(self.node, terms))), terms[0].shape)

    def scale(self, numbers: Ints, factors: Weight) -> Ints:
        """`factors` broadcasts with `numbers`."""
        shape = np.broadcast_shapes(numbers.shape, factors.shape)
        size = math.prod(shape)
        spread = Moved(factors, lambda tensor: tensor.expand(shape).flatten(), (size,))
        return self.add(net.Scale(size, self.node(np.broadcast_to(numbers, shape)), self.weight(spread)), shape)

    def times(self, numbers: Ints, factor: float) -> Ints:
        return numbers if factor == 1 else self.scale(numbers, Literal.of(factor))

    def dense(self, numbers: Ints, matrix: Weight, bias: Weight | None = None) -> Ints:
        """Along the last axis, by a matrix of inputs by outputs."""
        shape = (*numbers.shape[:-1], matrix.shape[1])
        bias_name = self.weight(bias) if bias else None
        return self.add(net.Dense(math.prod(shape), self.node(numbers), self.weight(matrix), False, bias_name), shape)

    def relu(self, numbers: Ints) -> Ints:
        return self.add(net.Relu(numbers.size, self.node(numbers)), numbers.shape)

    def maximum(self, stacked: Ints) -> Ints:
        """Along the first axis."""
        return self.add(net.Max(stacked[0].size, self.node(stacked)), stacked.shape[1:])

    def finish(self, outputs: Sequence[Ints]) -> tuple[tuple[net.Node, ...], dict[str, Weight]]:
        """The nodes that `outputs` depend on, ending in a node that joins them, and their weights."""
        last = self.node(np.concatenate([output.ravel() for output in outputs]))
        nodes = net.pruned(self.nodes[: last + 1])
        # Names that count only the weights in use make equal graphs equal, whatever else their calls computed.
        used = dict.fromkeys(name for node in nodes for name in net.weight_names(node))
        names = {old: f"weight_{place}" for place, old in enumerate(used)}
        renamed = tuple(net.with_weight_names(node, names.__getitem__) for node in nodes)
        return renamed, {new: self._weights[old] for old, new in names.items()}
