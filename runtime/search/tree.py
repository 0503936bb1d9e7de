"""The record of every split, which then guides the checked proof."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propc.speclang.numbers import Bools, Floats, Ints


class Guide(NamedTuple):
    """By node: its first child or -1, its split, the number of leaves below it, and whether it was never bounded."""

    roots: Floats
    children: Ints
    axes: Ints
    cuts: Floats
    leaves: Ints
    is_unexplored: Bools

    def root_of(self, box: Floats) -> int:
        return int(np.abs(self.roots - box).sum(axis=(1, 2)).argmin())


class SplitTree:
    """Nodes 0 to `roots - 1` are the region's boxes. Split k cuts `nodes[k]` along `axes[k]` at `cuts[k]`,
    into the lower part `roots + 2k` and the upper part `roots + 2k + 1`.
    """

    def __init__(self, lower: Floats, upper: Floats) -> None:
        self._lower, self._upper = lower, upper
        self._batches: list[tuple[Ints, Ints, Floats]] = []
        self.size = len(lower)

    def split(self, nodes: Ints, axes: Ints, cuts: Floats) -> Ints:
        """Record the splits, and return the new nodes in order."""
        self._batches.append((nodes, axes, cuts))
        self.size += 2 * len(nodes)
        return np.arange(self.size - 2 * len(nodes), self.size)

    def guide(self, unexplored: Ints | Sequence[int] = ()) -> Guide:
        children, axes = np.full((2, self.size), -1)
        cuts, leaves, end = np.zeros(self.size), np.ones(self.size, np.int64), self.size
        for nodes, own_axes, own_cuts in reversed(self._batches):
            axes[nodes], cuts[nodes] = own_axes, own_cuts
            children[nodes] = firsts = np.arange(end - 2 * len(nodes), end, 2)
            leaves[nodes], end = leaves[firsts] + leaves[firsts + 1], firsts[0]
        is_unexplored = np.isin(np.arange(self.size), unexplored)
        return Guide(np.stack([self._lower, self._upper], axis=1), children, axes, cuts, leaves, is_unexplored)
