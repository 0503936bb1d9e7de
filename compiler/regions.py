"""Sorts an assumption into boxes, equal inputs, bounds that move with a family's data, and the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from propc.compiler.boxes import Box, boxes_around
from propc.compiler.passes import Simplifier
from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT, Affine
from propc.speclang.evaluation import holds
from propc.speclang.family import Table
from propc.speclang.formula import TRUE, And, Atom, Bounds, Formula, Or, conjuncts, map_leaves, reads_data
from propc.speclang.numbers import Bools, Floats, Ints, Rationals
from propc.speclang.spec import Signature


@dataclass(frozen=True, eq=False)
class MovingBounds:
    """Bounds on inputs whose limits are forms over a family's data."""

    variables: Ints
    is_upper: Bools
    strict: Bools
    limits: tuple[Affine, ...]

    @cached_property
    def _columns(self) -> Ints | None:
        """If each limit is a datum as it stands, their columns."""
        firsts = [limit.terms[0][0] for limit in self.limits if limit.terms]
        return np.array(firsts) - FIRST_DATUM if tuple(map(Affine.variable, firsts)) == self.limits else None

    def at(self, table: Table, member: int) -> Bounds:
        if self._columns is None:
            values = Rationals.of(table.fill(limit, member).constant for limit in self.limits)
        else:
            values = table.row(member)[self._columns]
        return Bounds(self.variables, self.is_upper, self.strict, values)

    def enclosure(self, table: Table, signature: Signature) -> Floats:
        """Lower and upper ends by inputs by members, in the model's numbers and rounded outward."""
        ends = np.full((2, signature.input_size, len(table.blocks[0])), np.inf)
        ends[0] = -np.inf
        for variable, is_upper, limit in zip(self.variables.tolist(), self.is_upper, self.limits, strict=True):
            mean, std = signature.scaling(variable)
            value, error = table.estimate((limit - Affine((), mean)).scaled(1 / std))
            end = ends[int(is_upper), variable]
            end[:] = np.minimum(end, value + error) if is_upper else np.maximum(end, value - error)
        return ends


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """The points that lie in a box, keep the `moving` bounds, meet `condition`, and have `x == x[shared]`.

    No formula reads an input that is shared from another.
    """

    boxes: tuple[Box, ...]
    condition: Formula = TRUE
    shared: Ints | None = None
    moving: MovingBounds | None = None

    def contains(self, x: Sequence[Fraction], box: int) -> bool:
        """Whether `x` is a point of a plain property's region, in the box with that number."""
        is_shared = self.shared is None or all(x[source] == value for source, value in zip(self.shared, x, strict=True))
        return is_shared and self.boxes[box].contains(x) and holds(self.condition, x, [])

    def formula(self) -> Formula:
        terms: list[Formula] = [Or(tuple(box.bounds() for box in self.boxes)), self.condition]
        for variable, source in enumerate([] if self.shared is None else self.shared.tolist()):
            difference = Affine.variable(variable) - Affine.variable(source)
            terms += [Atom(difference, strict=False), Atom(-difference, strict=False)] * (variable != source)
        if moving := self.moving:
            for variable, is_upper, strict, limit in zip(
                moving.variables.tolist(), moving.is_upper, moving.strict.tolist(), moving.limits, strict=True
            ):
                excess = Affine.variable(variable) - limit
                terms.append(Atom(-excess if is_upper else excess, strict))
        return And(tuple(terms))

    def with_shared_inputs(self, formula: Formula) -> Formula:
        return formula if self.shared is None else _renamed(formula, self.shared)

    def filled(self, table: Table, member: int, condition: Formula) -> Region:
        """One member's region, given its own simplified `condition`."""
        if not self.boxes:
            return Region(())
        moving = [self.moving.at(table, member)] if self.moving else []
        fixed = [box.bounds() for box in self.boxes]
        terms = [*moving, *conjuncts(condition), fixed[0] if len(fixed) == 1 else Or(tuple(fixed))]
        boxes, rest = boxes_around(terms, len(self.boxes[0].lower))
        return _region(boxes, Simplifier()(And(tuple(rest))), self.shared, None)


def to_region(assumption: Formula, signature: Signature, simplify: Simplifier) -> Region:
    terms = conjuncts(simplify(assumption, keep_bounds=True))
    shared = _equal_inputs(terms, signature)
    if shared is not None:
        terms = conjuncts(simplify(_renamed(And(terms), shared), keep_bounds=True))
    fixed: list[Formula] = []
    moving: list[Atom] = []
    loose: list[Formula] = []
    for term in terms:
        if not reads_data(term):
            fixed.append(term)
        elif isinstance(term, Atom) and len(term.margin.split_data()[0].terms) == 1:
            moving.append(term)
        else:
            loose.append(term)
    boxes, rest = boxes_around(fixed, signature.input_size)
    condition = simplify(And((*rest, *loose))) if rest or loose else TRUE
    return _region(boxes, condition, shared, _moving_bounds(moving) if moving else None)


def _region(boxes: tuple[Box, ...], condition: Formula, shared: Ints | None, moving: MovingBounds | None) -> Region:
    return Region(boxes if shared is None else tuple(box.take(shared) for box in boxes), condition, shared, moving)


def _moving_bounds(atoms: list[Atom]) -> MovingBounds:
    firsts = [atom.margin.terms[0] for atom in atoms]
    return MovingBounds(
        variables=np.array([variable for variable, _ in firsts]),
        is_upper=np.array([coefficient < 0 for _, coefficient in firsts]),
        strict=np.array([atom.strict for atom in atoms]),
        limits=tuple(atom.margin.split_data()[1].scaled(-1 / atom.margin.terms[0][1]) for atom in atoms),
    )


def _equal_inputs(terms: tuple[Formula, ...], signature: Signature) -> Ints | None:
    """For each input, the first one that `terms` make equal to it and that is normalised alike."""
    at_least = set()
    for term in terms:
        if isinstance(term, Atom) and len(term.margin.terms) == 2 and not (term.strict or term.margin.constant):
            (first, weight), (second, other_weight) = term.margin.terms
            if weight == -other_weight and second < FIRST_OUTPUT:
                at_least.add((first, second) if weight > 0 else (second, first))
    pairs = [
        (a, b) for a, b in at_least if a < b and (b, a) in at_least and signature.scaling(a) == signature.scaling(b)
    ]
    if not pairs:
        return None
    shared, (left, right) = np.arange(signature.input_size), np.array(pairs).T
    while (shared[left] != shared[right]).any():
        lowest = np.minimum(shared[left], shared[right])
        np.minimum.at(shared, np.concatenate([shared[left], shared[right]]), np.tile(lowest, 2))
        while (shared != shared[shared]).any():
            shared = shared[shared]
    return shared


def _renamed(formula: Formula, shared: Ints) -> Formula:
    def source(variable: int) -> Affine | None:
        return Affine.variable(int(shared[variable])) if variable < FIRST_OUTPUT else None

    def rename(leaf: Atom | Bounds) -> Formula:
        if isinstance(leaf, Bounds):
            return replace(leaf, variables=shared[leaf.variables])
        return replace(leaf, margin=leaf.margin.substituted(source))

    return map_leaves([formula], rename)[0]
