"""Builds `Net` nodes from arrays of element numbers, each of which stands for one value of one node."""

from collections.abc import Sequence

import numpy as np
import torch

from propc.compiler import net
from propc.compiler.capture.weights import Cast, Recipe, Rounded
from propc.speclang.numbers import Array, Ints


class Builder:
    def __init__(self) -> None:
        self.nodes: list[net.Node] = []
        self.recipes: dict[str, Recipe] = {}
        self.inexact: dict[str, net.WeightError] = {}  # As in `Net`.
        self._starts = [0]

    def add(self, node: net.Node, shape: Sequence[int]) -> Ints:
        self.nodes.append(node)
        self._starts.append(self._starts[-1] + node.size)
        return np.arange(*self._starts[-2:]).reshape(shape)

    def node(self, numbers: Ints) -> int:
        """A node that holds just these elements, in order."""
        flat, starts = numbers.ravel(), np.array(self._starts)
        owners = np.searchsorted(starts, flat, side="right") - 1
        sources, which = np.unique(owners, return_inverse=True)
        sizes = np.diff(starts)[sources]
        picks = flat - starts[owners] + (np.cumsum(sizes) - sizes)[which]
        if len(sources) == 1 and np.array_equal(picks, np.arange(sizes[0])):
            return int(sources[0])
        self.add(net.Index(len(picks), tuple(sources.tolist()), picks), flat.shape)
        return len(self.nodes) - 1

    def weight(self, recipe: Recipe) -> str:
        self.recipes[name := f"weight_{len(self.recipes)}"] = recipe
        if isinstance(recipe, Rounded):
            self.inexact[name] = net.WeightError(recipe.roundings)
        return name

    def constant(self, recipe: Recipe, shape: Sequence[int]) -> Ints:
        return self.add(net.Constant(int(np.prod(shape)), self.weight(recipe)), shape)

    def number(self, value: float) -> Ints:
        return self.constant(fixed(np.array([value])), ())

    def sum(self, *terms: Ints) -> Ints:
        terms = np.broadcast_arrays(*terms)
        return self.add(net.Sum(terms[0].size, tuple(map(self.node, terms))), terms[0].shape)

    def scale(self, numbers: Ints, factors: Recipe, shape: Sequence[int]) -> Ints:
        """`factors` has `shape`, and broadcasts with `numbers`."""
        numbers = np.broadcast_to(numbers, np.broadcast_shapes(numbers.shape, tuple(shape)))

        def spread(cast: Cast) -> torch.Tensor:
            return factors(cast).expand(numbers.shape or (1,)).flatten()

        weight = self.weight(Rounded(spread, factors.roundings) if isinstance(factors, Rounded) else spread)
        return self.add(net.Scale(numbers.size, self.node(numbers), weight), numbers.shape)

    def times(self, numbers: Ints, factor: float) -> Ints:
        return numbers if factor == 1 else self.scale(numbers, fixed(np.array([factor])), ())

    def dense(self, numbers: Ints, matrix: Recipe, width: int, bias: Recipe | None = None) -> Ints:
        """Along the last axis, by a matrix of inputs by `width` outputs."""
        size, names = numbers.size // numbers.shape[-1] * width, (self.weight(matrix), bias and self.weight(bias))
        return self.add(net.Dense(size, self.node(numbers), names[0], False, names[1]), (*numbers.shape[:-1], width))

    def relu(self, numbers: Ints) -> Ints:
        return self.add(net.Relu(numbers.size, self.node(numbers)), numbers.shape)

    def maximum(self, stacked: Ints) -> Ints:
        """Along the first axis."""
        return self.add(net.Max(stacked[0].size, self.node(stacked)), stacked.shape[1:])

    def finish(self, outputs: Sequence[Ints]) -> tuple[tuple[net.Node, ...], dict[str, Recipe]]:
        """The nodes that `outputs` depend on, ending in a node that joins them, and their weights."""
        last = self.node(np.concatenate([output.ravel() for output in outputs]))
        nodes = tuple(net.pruned(self.nodes[: last + 1]))
        return nodes, {name: self.recipes[name] for node in nodes for name in net.weight_names(node)}


def fixed(array: Array) -> Recipe:
    tensor = torch.tensor(array, dtype=torch.float64)
    return lambda cast: cast(tensor)
