"""Whether closed boxes cover a root box, over the reals.

Cells are cut along leaves' faces until each lies in one leaf or meets none. Only the order of endpoints decides, so
no rounding can. A finite union of closed boxes is closed, so leaves without volume never complete a cover.

Where leaves overlap only at their rims, a first pass drops each leaf from the cells that its core misses. That can
only leave holes, which are then cut again with every leaf.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Literal

import numpy as np

from propc.runtime.leaves.artifact import Artifact, Box
from propc.speclang.numbers import Array, Bools, Floats, Ints, format_number

_BATCH_STEPS = 1 << 17
_STEPS_PER_BATCH = 2000  # NumPy's fixed cost, so that effort follows time.
_COMPARISONS_PER_STEP = 64  # Of plain ones along an array, likewise.
_RIMS = (2.0**-20, *2.0 ** np.arange(-7, -1.4, 0.5))  # As shares of a leaf's width.
_FEWEST_FOR_CORES = 16

Ends = tuple[Array, Array]  # Lower and upper, as places in the sorted endpoints.


class OutOfEffort(Exception):
    """Coverage is undecided."""


@dataclass(frozen=True, slots=True)
class _Cells:
    """Boxes still to be covered, and pairs of a cell and a leaf that may meet it, sorted by cell."""

    lo: Array
    hi: Array
    cell: Ints
    leaf: Ints

    def only(self, cells: Bools) -> _Cells:
        pairs = cells[self.cell]
        return _Cells(self.lo[cells], self.hi[cells], (np.cumsum(cells) - 1)[self.cell[pairs]], self.leaf[pairs])


def find_gap(artifact: Artifact, effort: int) -> Box | None:
    lo, hi = np.array([leaf.box.lo for leaf in artifact.leaves]), np.array([leaf.box.hi for leaf in artifact.leaves])
    return gap_between(np.array([artifact.root.lo, artifact.root.hi]), lo, hi, effort)


def gap_between(root: Floats, lo: Floats, hi: Floats, effort: int) -> Box | None:
    """A box in the root whose interior meets no leaf, or None if they cover it. It is flat only where the root is.

    `root` is its two ends, and `lo` and `hi` have a row for each leaf. One step of `effort` compares a leaf with a cell
    in one coordinate.
    """
    gap_lo, gap_hi = root.copy()
    lo, hi = np.maximum(lo, gap_lo), np.minimum(hi, gap_hi)
    meets_root = (lo <= hi).all(axis=1)
    lo, hi = lo[meets_root], hi[meets_root]
    if len(lo):
        axes = ((lo > gap_lo) | (hi < gap_hi)).any(axis=0)
        if not axes.any():
            return None
        lo, hi = lo[:, axes], hi[:, axes]
        values, places = np.unique(np.vstack([gap_lo[axes], gap_hi[axes], lo, hi]).ravel(), return_inverse=True)
        ranks = places.astype(np.int32).reshape(2 + 2 * len(lo), -1)
        if (cell := _empty_cell(ranks, values, effort)) is None:
            return None
        gap_lo[axes], gap_hi[axes] = values[cell[0]], _short_of_flat_leaves(values[cell[0]], values[cell[1]], lo, hi)
    return Box(gap_lo.tolist(), gap_hi.tolist())


def _empty_cell(ranks: Array, values: Floats, effort: int) -> Ends | None:
    """The rows of `ranks` are the root's ends, the leaves' lower ends and their upper ends, as places in `values`."""
    count = len(ranks) // 2 - 1
    root = _Cells(ranks[:1], ranks[1:2], np.zeros(count, np.int64), np.arange(count))
    if cores := _cores(ranks[2 : 2 + count], ranks[2 + count :], values):
        # A tiling takes about one step for each end and level of its tree. The first pass may take a few times that.
        cutter = _Cutter(ranks, values, min(effort, 2 * (ranks.size + 50 * _STEPS_PER_BATCH) * count.bit_length()))
        with suppress(OutOfEffort):
            return cutter.first_hole(cutter.with_every_leaf(*holes) for holes in cutter.holes(root, cores))
    return _Cutter(ranks, values, effort).first_hole([root])


def _cores(lows: Array, highs: Array, values: Floats) -> Ends | None:
    """The leaves without rims, if that is what it takes for a cut through the root to cross none."""

    def have_clean_cut(starts: Array, ends: Array) -> bool:
        return bool((np.sort(ends, axis=0)[:-1] <= np.sort(starts, axis=0)[1:]).any())

    if len(lows) < _FEWEST_FOR_CORES or have_clean_cut(lows, highs):
        return None
    lo, hi = values[lows], values[highs]
    with np.errstate(all="ignore"):
        for rim, wider in pairwise(_RIMS):
            if have_clean_cut(lo + rim * (hi - lo), hi - rim * (hi - lo)):
                starts = np.searchsorted(values, lo + wider * (hi - lo), "right") - 1
                ends = np.searchsorted(values, hi - wider * (hi - lo))
                return starts.astype(lows.dtype), ends.astype(lows.dtype)
    return None


class _Cutter:
    def __init__(self, ranks: Array, values: Floats, effort: int) -> None:
        self._leaves, self._values, self._effort = np.split(ranks[2:], 2), values, effort

    def _spend(self, steps: int) -> None:
        self._effort -= steps + _STEPS_PER_BATCH
        if self._effort < 0:
            raise OutOfEffort

    def first_hole(self, starts: Iterable[_Cells]) -> Ends | None:
        return next(((lo[0], hi[0]) for start in starts for lo, hi in self.holes(start)), None)

    def with_every_leaf(self, lo: Array, hi: Array) -> _Cells:
        """These cells, each with all the leaves that meet it."""
        lows, highs = (np.ascontiguousarray(ends.T) for ends in self._leaves)
        self._spend(len(lo) * lows.size // _COMPARISONS_PER_STEP)
        pairs = zip(lo[:, :, None], hi[:, :, None], strict=True)
        found = [np.flatnonzero(((lows < own_hi) & (highs > own_lo)).all(axis=0)) for own_lo, own_hi in pairs]
        return _Cells(lo, hi, np.repeat(np.arange(len(lo)), list(map(len, found))), np.concatenate(found))

    def holes(self, start: _Cells, cores: Ends | None = None) -> Iterator[Ends]:
        """Batches of boxes that no leaf meets, or no core. All the rest of `start` lies in leaves."""
        waiting, (lows, highs) = [start], self._leaves
        while waiting:
            cells = waiting.pop()
            count, steps = len(cells.lo), len(cells.leaf) * cells.lo.shape[1]
            if count > 1 and steps > _BATCH_STEPS:
                first = np.arange(count) < count // 2
                waiting += [cells.only(~first), cells.only(first)]
                continue
            self._spend(steps)
            cell_lo, cell_hi = cells.lo[cells.cell], cells.hi[cells.cell]
            lo, hi = inner = np.maximum(lows[cells.leaf], cell_lo), np.minimum(highs[cells.leaf], cell_hi)
            if cores:
                inner = np.maximum(cores[0][cells.leaf], lo), np.minimum(cores[1][cells.leaf], hi)
            meets, is_open = (inner[0] < inner[1]).all(axis=1), np.ones(count, np.bool_)
            is_open[cells.cell[((lo == cell_lo) & (hi == cell_hi)).all(axis=1)]] = False
            if (is_hole := is_open & (np.bincount(cells.cell[meets], minlength=count) == 0)).any():
                yield cells.lo[is_hole], cells.hi[is_hole]
            if (is_open := is_open & ~is_hole).any():
                kept = meets & is_open[cells.cell]
                remaining = _Cells(cells.lo, cells.hi, cells.cell[kept], cells.leaf[kept]).only(is_open)
                ends = lo[kept], hi[kept]
                cuts = _best_cuts(remaining, *ends, (inner[0][kept], inner[1][kept]) if cores else None, self._values)
                waiting.append(_halves(remaining, *ends, *cuts))


def _halves(cells: _Cells, lo: Array, hi: Array, axis: Ints, cut: Ints) -> _Cells:
    """Every cell cut in two. `lo` and `hi` are each pair's part of its cell."""
    count, pairs = len(cut), np.arange(len(lo))
    lower_hi, upper_lo = cells.hi.copy(), cells.lo.copy()
    lower_hi[np.arange(count), axis] = upper_lo[np.arange(count), axis] = cut
    below, above = lo[pairs, axis[cells.cell]] < cut[cells.cell], hi[pairs, axis[cells.cell]] > cut[cells.cell]
    return _Cells(
        np.vstack([cells.lo, upper_lo]),
        np.vstack([lower_hi, cells.hi]),
        np.concatenate([cells.cell[below], cells.cell[above] + count]),
        np.concatenate([cells.leaf[below], cells.leaf[above]]),
    )


def _best_cuts(cells: _Cells, lo: Array, hi: Array, cores: Ends | None, values: Floats) -> tuple[Ints, Ints]:
    """For each cell, the axis and place of a face inside it: one that crosses no leaf if possible, and well balanced.

    A search tree's leaves always have such a face, so none of them is ever looked at on both sides of a cut.
    Failing that, it is a face of the leaf that fills most of the cell, as cutting along slivers multiplies the work.
    With `cores`, only a cut through a core counts as crossing its leaf.
    """
    size, span = lo.shape[1], int(cells.hi.max()) + 1
    # One sort serves every cell and axis, as each has its own range of keys.
    offsets = (cells.cell[:, None] * size + np.arange(size)) * span
    starts, ends = offsets + lo, offsets + hi
    faces = np.sort(np.concatenate([starts[lo > cells.lo[cells.cell]], ends[hi < cells.hi[cells.cell]]]))
    faces = faces[np.diff(faces, prepend=-1) > 0]
    group, place = np.divmod(faces, span)
    cell, axis = np.divmod(group, size)
    counts = np.bincount(cells.cell)
    earlier = (np.cumsum(counts) - counts)[cell] * size + axis * counts[cell]

    def before(keys: Array, side: Literal["left", "right"]) -> Ints:
        return np.asarray(np.searchsorted(np.sort(keys, axis=None), faces, side) - earlier)

    below = before(offsets + cores[0] if cores else starts, "left")
    above = counts[cell] - before(offsets + cores[1] if cores else ends, "right")
    # Between two rows of cores, the face that most leaves reach is the one that leaves no sliver.
    reach = (before(starts, "right") - before(ends, "left")) / (counts[cell] + 1) if cores else 0
    with np.errstate(all="ignore"):
        largest = _cheapest(-np.log(values[hi] / 2 - values[lo] / 2).sum(axis=1), cells.cell)[cell]
    is_of_largest = (place == lo[largest, axis]) | (place == hi[largest, axis])
    tier = np.where(below + above == counts[cell], 0, np.where(is_of_largest, 1, 3))
    best = _cheapest(below**2 + above**2 + tier * counts[cell] ** 2 - reach, cell)
    return axis[best], place[best]


def _cheapest(cost: Array, cell: Ints) -> Ints:
    """The place of each cell's first lowest cost. `cell` is sorted, and skips none."""
    ties = np.flatnonzero(cost == np.minimum.reduceat(cost, np.flatnonzero(np.diff(cell, prepend=-1)))[cell])
    return ties[np.diff(cell[ties], prepend=-1) > 0]


def _short_of_flat_leaves(gap_lo: Floats, gap_hi: Floats, lo: Floats, hi: Floats) -> Floats:
    """Upper ends that leave out the leaves without volume which run through the gap."""
    crossing = ((lo < gap_hi) & (hi > gap_lo)).all(axis=1)
    slices = np.where(lo[crossing] == hi[crossing], lo[crossing], np.inf)
    return np.asarray(np.minimum(gap_hi, slices.min(axis=0, initial=np.inf)))


def inner_point(gap: Box) -> list[str]:
    """The gap's middle, as an exact decimal where no float lies strictly between its ends."""

    def middle(lo: float, hi: float) -> str:
        exact = (Fraction(lo) + Fraction(hi)) / 2
        return repr(float(exact)) if lo == hi or lo < float(exact) < hi else format_number(exact)

    return list(map(middle, gap.lo, gap.hi, strict=True))
