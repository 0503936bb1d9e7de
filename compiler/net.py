"""A network as a graph of few node kinds over flat vectors, for one sample.

A node names earlier nodes by their place in `Net.nodes`, and weights by their key in `Net.weights`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from propc.speclang.errors import PropcError
from propc.speclang.numbers import Floats, FloatType, Ints


class NoRule(PropcError):
    """The model runs, but cannot be expressed as a `Net`. So it can be attacked, and not bounded."""

    def __init__(self, origin: str, reason: str) -> None:
        super().__init__(f"{origin}: {reason}", hint="docs/networks.md lists the operators")
        self.reason = reason


@dataclass(frozen=True, slots=True)
class Input:
    size: int


@dataclass(frozen=True, slots=True)
class Constant:
    size: int
    weight: str


@dataclass(frozen=True, slots=True)
class Dense:
    """The source, cut into rows, times a matrix: `rows @ weight`, or `rows @ weight.T` if `transposed`."""

    size: int
    source: int
    weight: str
    transposed: bool
    bias: str | None = None


@dataclass(frozen=True, slots=True)
class Conv:
    """A convolution in two dimensions, padded with zeros. Shapes are channels, height and width."""

    size: int
    source: int
    weight: str
    bias: str | None
    input_shape: tuple[int, int, int]
    output_shape: tuple[int, int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Index:
    """Elements picked from the joined sources: a slice, transpose, broadcast or concatenation."""

    size: int
    sources: tuple[int, ...]
    picks: Ints


@dataclass(frozen=True, slots=True)
class Sum:
    size: int
    sources: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Scale:
    """The source times a weight, element by element."""

    size: int
    source: int
    weight: str


@dataclass(frozen=True, slots=True)
class Relu:
    size: int
    source: int


@dataclass(frozen=True, slots=True)
class Max:
    """The source, cut into rows of `size`, reduced to the largest of each column."""

    size: int
    source: int


FunctionName = Literal["sigmoid", "tanh", "exp", "log", "sqrt", "reciprocal", "power", "sin", "cos", "floor", "sign"]


@dataclass(frozen=True, slots=True)
class Function:
    """A function of each element. `exponent` is that of a power: a whole number, 2 or more."""

    size: int
    source: int
    name: FunctionName
    exponent: int = 0


@dataclass(frozen=True, slots=True)
class Product:
    """Two sources, multiplied element by element."""

    size: int
    sources: tuple[int, ...]


Node = Input | Constant | Dense | Conv | Index | Sum | Scale | Relu | Max | Function | Product


@dataclass(frozen=True, slots=True, eq=False)
class WeightError:
    """Bounds the error of a weight that was worked out from the model's own; see `enclosure.py`.

    What a runtime computes is within this many roundings of `magnitude` of the real value, in the runtime's type. The
    weight in the `Net` is within as many in float64.
    """

    roundings: int
    magnitude: Floats | None = None  # In the weight's shape. None stands for the weight's absolute value.
    at_once: int = 0  # So many of the roundings stand for one larger error, as of TF32, and never average out.


@dataclass(frozen=True, slots=True)
class Net:
    """The first node is the only `Input` and the last is the output. A weight is exact unless it is in `inexact`."""

    nodes: tuple[Node, ...]
    weights: Mapping[str, Floats]
    dtype: FloatType = np.float32  # The coarsest type in which the model computes.
    inexact: Mapping[str, WeightError] = field(default_factory=dict)

    def magnitude(self, name: str) -> Floats:
        """At least the weight's absolute value. Its rounding errors are relative to this."""
        error = self.inexact.get(name)
        return np.abs(self.weights[name]) if error is None or error.magnitude is None else error.magnitude

    def roundings(self, node: Node) -> int:
        """Those that went into the node's weights."""
        return sum(self.inexact[name].roundings for name in weight_names(node) if name in self.inexact)


def terms(node: Node, weights: Mapping[str, Floats]) -> int:
    """How many products are added up in one element of the node."""
    if isinstance(node, Dense):
        return int(weights[node.weight].shape[1 if node.transposed else 0])
    return int(weights[node.weight][0].size) if isinstance(node, Conv) else 1


def sources(node: Node) -> tuple[int, ...]:
    if isinstance(node, Index | Sum | Product):
        return node.sources
    return () if isinstance(node, Input | Constant) else (node.source,)


def product(size: int, runs: Sequence[tuple[Sequence[Node], Ints, Ints]]) -> tuple[Node, ...]:
    """Several nets side by side. Each is given with the inputs that it reads and the order of its outputs.

    The weights of run k get the prefix `k.`, unless there is just one run.
    """
    if len(runs) == 1 and all(np.array_equal(picks, np.arange(len(picks))) for picks in runs[0][1:]):
        return tuple(runs[0][0])
    nodes: list[Node] = [Input(size)]
    outputs = []
    for run, (own, feed, order) in enumerate(runs):
        start, prefix = len(nodes), f"{run}." if runs[1:] else ""
        nodes += [Index(len(feed), (0,), feed), *(_shifted(node, start, prefix) for node in own[1:])]
        nodes.append(Index(len(order), (len(nodes) - 1,), order))
        outputs.append(len(nodes) - 1)
    total = sum(len(order) for _, _, order in runs)
    return (*nodes, Index(total, tuple(outputs), np.arange(total)))


def product_weights[T](runs: Sequence[Mapping[str, T]]) -> Mapping[str, T]:
    return (
        {f"{k}.{name}": weight for k, own in enumerate(runs) for name, weight in own.items()} if runs[1:] else runs[0]
    )


def _shifted(node: Node, by: int, prefix: str) -> Node:
    return renumbered(with_weight_names(node, lambda name: prefix + name), lambda source: source + by)


def with_weight_names(node: Node, rename: Callable[[str], str]) -> Node:
    if isinstance(node, Constant | Dense | Conv | Scale):
        node = replace(node, weight=rename(node.weight))
    if isinstance(node, Dense | Conv) and node.bias:
        node = replace(node, bias=rename(node.bias))
    return node


def renumbered(node: Node, place: Callable[[int], int]) -> Node:
    if isinstance(node, Index | Sum | Product):
        return replace(node, sources=tuple(map(place, node.sources)))
    return node if isinstance(node, Input | Constant) else replace(node, source=place(node.source))


def pruned(nodes: Sequence[Node]) -> list[Node]:
    """The input, and what the last node needs."""
    needed = {0, len(nodes) - 1}
    for place in reversed(range(len(nodes))):
        if place in needed:
            needed.update(sources(nodes[place]))
    places = {old: new for new, old in enumerate(sorted(needed))}
    return [renumbered(nodes[old], places.__getitem__) for old in places]


def weight_names(node: Node) -> list[str]:
    names = [node.weight] if isinstance(node, Constant | Dense | Conv | Scale) else []
    return [*names, node.bias] if isinstance(node, Dense | Conv) and node.bias else names
