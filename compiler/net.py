"""A network as a graph of few node kinds over flat vectors, for one sample.

A node names earlier nodes by their place in `Net.nodes`, and weights by their key in `Net.weights`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from propc.speclang.numbers import Floats, Ints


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


@dataclass(frozen=True, slots=True, eq=False)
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


Node = Input | Constant | Dense | Index | Sum | Scale | Relu


@dataclass(frozen=True, slots=True)
class Net:
    """The first node is the only `Input` and the last is the output."""

    nodes: tuple[Node, ...]
    weights: Mapping[str, Floats]


def sources(node: Node) -> tuple[int, ...]:
    if isinstance(node, Index | Sum):
        return node.sources
    return () if isinstance(node, Input | Constant) else (node.source,)


def shifted(node: Node, by: int, prefix: str) -> Node:
    """`node` as part of a larger net, which has `by` nodes before its own and prefixes its weights."""
    if isinstance(node, Constant | Dense | Scale):
        node = replace(node, weight=prefix + node.weight)
    if isinstance(node, Index | Sum):
        return replace(node, sources=tuple(source + by for source in node.sources))
    return node if isinstance(node, Input | Constant) else replace(node, source=node.source + by)
