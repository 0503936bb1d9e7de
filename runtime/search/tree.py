"""The record of every split, from which a proof's boxes can be rebuilt."""

from collections.abc import Iterator

import numpy as np

from propc.speclang.numbers import Floats, Ints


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

    def leaves(self) -> Iterator[tuple[Floats, Floats]]:
        """Boxes that together cover the region."""
        boxes = dict(enumerate(zip(self._lower, self._upper, strict=True)))
        child = len(boxes)
        for batch in self._batches:
            for node, axis, cut in zip(*batch, strict=True):
                lower, upper = boxes.pop(node)
                is_cut = np.arange(len(lower)) == axis
                boxes[child] = lower, np.where(is_cut, cut, upper)
                boxes[child + 1] = np.where(is_cut, cut, lower), upper
                child += 2
        return iter(boxes.values())
