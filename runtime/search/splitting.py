"""Input splitting with the kernel, a batch of boxes at a time, depth first. Its tree guides the checked proof."""

from typing import NamedTuple

import numpy as np

from propc.runtime.bounds.box_bounds import BoxBounds
from propc.runtime.replay.problem import Problem
from propc.runtime.search.branching import Probes
from propc.runtime.search.tree import SplitTree
from propc.speclang.numbers import Array, Bools, Floats, Ints

_BATCH_SECONDS = 0.02
_LARGEST_BATCH = 1024
_MOST_BYTES = 1 << 30  # For the open boxes and the tree.
_TREE_BYTES_PER_NODE = 12
_NEAR_ERROR = 8  # A margin within this many times the rounding allowance is out of a bound's reach.


class Boxes(NamedTuple):
    lower: Floats
    upper: Floats
    states: Array
    bounds: Floats  # By clause.
    goals: Bools  # Those still to prove here.
    nodes: Ints
    roots: Ints
    shares: Floats  # Of the region, counting each split as a half.

    def take(self, selection: Ints | slice) -> Boxes:
        return Boxes._make(column[selection] for column in self)


class Splitting:
    def __init__(self, problem: Problem, part: tuple[Floats, Floats, Bools] | None = None) -> None:
        """`part` has the ends of some boxes and their goals, in place of the whole region."""
        self._problem, self._clauses = problem, problem.clauses
        self._kernel = BoxBounds(problem.layers, self._clauses.rows)
        everything = np.ones((len(problem.lower), len(problem.case.goals)), np.bool_)
        lower, upper, pending = part or (problem.lower, problem.upper, everything)
        count = len(lower)
        places = problem.nearest_boxes((lower + upper) / 2) if part else np.arange(count)
        known = self._kernel.nothing_known(count)
        roots = Boxes(lower, upper, *known, pending, np.arange(count), places, np.full(count, 1 / count))
        self._stack = [roots]
        self._box_bytes = sum(column.nbytes for column in roots) // count
        self.tree = SplitTree(lower, upper)
        self.open_boxes = pending.sum(axis=0)  # By goal. A goal with none left is proved.
        self.unprovable = np.zeros(pending.shape[1], np.bool_)  # A point was seen at which a bound cannot succeed.
        self.boxes_bounded = 0
        self.share_closed = 0.0

    @property
    def is_full(self) -> bool:
        open_boxes = self.tree.size - self.boxes_bounded
        return open_boxes * self._box_bytes + self.tree.size * _TREE_BYTES_PER_NODE > _MOST_BYTES

    @property
    def is_exhausted(self) -> bool:
        return not self._stack

    @property
    def unexplored(self) -> Ints:
        """The tree's nodes that wait to be bounded."""
        return np.concatenate([np.zeros(0, np.int64), *(boxes.nodes for boxes in self._stack)])

    def frontier(self) -> tuple[Floats, Floats, Ints] | None:
        """The boxes that come next, as hints for the attack."""
        return (self._stack[-1].lower, self._stack[-1].upper, self._stack[-1].roots) if self._stack else None

    def step(self, goals: Bools) -> Probes | None:
        """Bound one batch for `goals`, and split the boxes that stay open. A goal left out is given up."""
        boxes = self._pop()
        pending = boxes.goals & goals
        wanted = np.ascontiguousarray(self._clauses.under(pending) & ~(boxes.bounds > 0))
        batch = self._kernel(boxes.lower, boxes.upper, wanted, boxes.states, boxes.bounds)
        self.boxes_bounded += len(pending)

        proved = pending & (self._clauses.gates.evaluate(boxes.bounds.T).T > 0)
        self.open_boxes -= proved.sum(axis=0)
        pending &= ~proved
        is_open = pending.any(axis=1)
        self.share_closed += float(boxes.shares[~is_open].sum())
        if not is_open.any():
            return None

        chosen = np.flatnonzero(is_open)
        margins = self._problem.margins(batch.corners[chosen])
        pending_margins = np.where(pending[chosen].T, margins, np.inf)
        self.unprovable |= (pending_margins <= _NEAR_ERROR * batch.errors[chosen]).any(axis=1)
        order = chosen[np.argsort(-pending_margins.min(axis=0))]  # The worst ends on top of the stack.
        self._split(boxes._replace(goals=pending).take(order), batch.scores[order])
        return Probes(batch.corners[chosen], boxes.roots[chosen])

    def _pop(self) -> Boxes:
        cores, cost = self._kernel.cores, self._kernel.seconds_per_box
        room = int(np.clip(_BATCH_SECONDS * cores / cost, cores, _LARGEST_BATCH)) if cost else 1
        parts = []
        while self._stack and room:
            top = self._stack.pop()
            if len(top.nodes) > room:
                self._stack.append(top.take(slice(-room)))
            parts.append(top.take(slice(-room, None)))
            room -= len(parts[-1].nodes)
        return Boxes(*map(np.concatenate, zip(*parts, strict=True)))

    def _split(self, boxes: Boxes, scores: Floats) -> None:
        middles = boxes.lower / 2 + boxes.upper / 2
        can_split = (boxes.lower < middles) & (middles < boxes.upper)
        # Without a usable score, the widest input is cut.
        scores = np.where(can_split & (scores > 0), scores, 0)
        scores = np.where(scores.any(axis=1, keepdims=True), scores, (boxes.upper - boxes.lower) * can_split)
        # A box that cannot be cut stays counted as open, so its goals are never proved.
        self.unprovable |= boxes.goals[~can_split.any(axis=1)].any(axis=0)
        parents = np.flatnonzero(can_split.any(axis=1))
        if not len(parents):
            return
        axes = scores[parents].argmax(axis=1)
        cuts, firsts = middles[parents, axes], 2 * np.arange(len(parents))
        children = boxes.take(np.repeat(parents, 2))
        children.upper[firsts, axes] = children.lower[firsts + 1, axes] = cuts
        self.open_boxes += boxes.goals[parents].sum(axis=0)
        nodes = self.tree.split(boxes.nodes[parents], axes, cuts)
        self._stack.append(children._replace(nodes=nodes, shares=children.shares / 2))
