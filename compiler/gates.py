"""And/or DAGs over numbered leaves."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from propc.speclang.affine import ONE, Affine
from propc.speclang.formula import And, Atom, Formula, Or, fold
from propc.speclang.numbers import Array, Bools, Ints


@dataclass(frozen=True, slots=True)
class Level:
    """Independent gates. Each appends a value, the minimum or maximum of two earlier ones. Minima come first."""

    left: Ints
    right: Ints
    is_max: Bools


@dataclass(frozen=True)
class Gates:
    """An and/or DAG. Nodes are numbered leaves first, then gates, and a gate follows its children."""

    leaves: int
    is_or: tuple[bool, ...]
    children: tuple[tuple[int, ...], ...]
    roots: tuple[int, ...]

    @cached_property
    def schedule(self) -> tuple[list[Level], Ints]:
        """The DAG as levels of two-way gates, and where each root's value then lies.

        Pairing the two shallowest operands first keeps the depth logarithmic in the width.
        """
        pairs: list[tuple[int, int, bool]] = []
        by_depth: dict[int, list[int]] = defaultdict(list)
        placed = [(0, leaf) for leaf in range(self.leaves)]
        for is_or, children in zip(self.is_or, self.children, strict=True):
            ready = sorted(placed[child] for child in children)
            while len(ready) > 1:
                (_, left), (depth, right) = heapq.heappop(ready), heapq.heappop(ready)
                by_depth[depth + 1].append(len(pairs))
                heapq.heappush(ready, (depth + 1, self.leaves + len(pairs)))
                pairs.append((left, right, is_or))
            placed.append(ready[0])
        groups = [sorted(by_depth[depth], key=lambda pair: pairs[pair][2]) for depth in sorted(by_depth)]
        position = np.arange(self.leaves + len(pairs))
        position[[self.leaves + pair for group in groups for pair in group]] = position[self.leaves :].copy()
        table = np.array(pairs, np.int64).reshape(-1, 3)
        levels = [Level(position[table[g, 0]], position[table[g, 1]], table[g, 2] == 1) for g in groups]
        return levels, position[[placed[root][1] for root in self.roots]]

    def evaluate(self, leaves: Array) -> Array:
        """Roots by points, from leaves by points: margins from margins, or truth from truth."""
        levels, roots = self.schedule
        values = np.empty((self.leaves + sum(len(level.left) for level in levels), leaves.shape[1]), leaves.dtype)
        values[: (end := self.leaves)] = leaves
        for level in levels:
            left, right = values[level.left], values[level.right]
            gates = np.where(level.is_max[:, None], np.maximum(left, right), np.minimum(left, right))
            values[end : (end := end + len(gates))] = gates
        return np.asarray(values[roots])


class Numbering[Leaf: Hashable]:
    """Gives equal leaves and equal gates of simplified formulas one number. `true` and `false` become 1 and -1."""

    def __init__(self) -> None:
        self.leaves: dict[Leaf, int] = {}
        self._gates: dict[tuple[bool, tuple[int, ...]], int] = {}  # Counted down from -1 until the leaves are known.
        self._roots: list[int] = []

    def add(self, formulas: Sequence[Formula], leaf: Callable[[Atom], Leaf]) -> range:
        """Make `formulas` the next roots, and return their places."""

        def number(node: Formula, terms: list[int]) -> int:
            if terms:
                return self._gates.setdefault((isinstance(node, Or), tuple(terms)), ~len(self._gates))
            if not isinstance(node, Atom):
                assert isinstance(node, And | Or)
                node = Atom(Affine((), ONE if isinstance(node, And) else -ONE), strict=False)
            return self.leaves.setdefault(leaf(node), len(self.leaves))

        self._roots += fold(formulas, number)
        return range(len(self._roots) - len(formulas), len(self._roots))

    def gates(self) -> Gates:
        def final(numbers: Sequence[int]) -> tuple[int, ...]:
            return tuple(number if number >= 0 else len(self.leaves) + ~number for number in numbers)

        is_or, children = (tuple(gate[0] for gate in self._gates), tuple(final(gate[1]) for gate in self._gates))
        return Gates(len(self.leaves), is_or, children, final(self._roots))
