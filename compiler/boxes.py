"""Exact boxes, and the boxes around a formula on inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from propc.speclang.formula import And, Atom, Bounds, Formula, Or, children, fold
from propc.speclang.numbers import Bools, Ints, Rationals
from propc.speclang.spec import Signature, scalings

# A product of unions that would have more boxes than this, or more bounds in all, is kept as a condition.
_MOST_BOXES = 4096
_MOST_BOUNDS = 1 << 23
_NO_LIMITS = Rationals.from_text(["-inf", "inf"])


@dataclass(frozen=True, slots=True, eq=False)
class Box:
    """Exact limits on every input. A missing limit is infinite; an open one excludes its end."""

    lower: Rationals
    upper: Rationals
    lower_open: Bools
    upper_open: Bools

    @staticmethod
    def meeting(parts: Sequence[Bounds], size: int) -> Box:
        """The box of the points that meet every bound."""
        limits = Rationals(np.repeat(_NO_LIMITS.text, size), np.repeat(_NO_LIMITS.nearest, size))
        is_open = np.zeros(2 * size, np.bool_)
        if parts:
            bounds = Bounds.join(parts)
            places, strict, values = bounds.variables + size * bounds.is_upper, bounds.strict, bounds.values
            if np.bincount(places, minlength=1).max() > 1:
                places, strict, values = _tightest(places, strict, values, size)
            limits.text[places], limits.nearest[places], is_open[places[strict]] = (values.text, values.nearest, True)
        return Box(limits[:size], limits[size:], is_open[:size], is_open[size:])

    def take(self, inputs: Ints) -> Box:
        return Box(self.lower[inputs], self.upper[inputs], self.lower_open[inputs], self.upper_open[inputs])

    def bounds(self) -> Bounds:
        values = Rationals.join([self.lower, self.upper])
        strict = np.concatenate([self.lower_open, self.upper_open])
        return Bounds.between(values, strict).take(np.isfinite(values.nearest))

    def empty_inputs(self) -> Bools:
        order = self.lower.compare(self.upper)
        return np.asarray((order > 0) | ((order == 0) & (self.lower_open | self.upper_open)))

    def contains(self, point: Sequence[Fraction]) -> bool:
        limits = zip(self.lower.text, self.upper.text, self.lower_open, self.upper_open, strict=True)
        return all(
            (low == "-inf" or (value > Fraction(low) if low_open else value >= Fraction(low)))
            and (high == "inf" or (value < Fraction(high) if high_open else value <= Fraction(high)))
            for value, (low, high, low_open, high_open) in zip(point, limits, strict=True)
        )

    def for_model(self, signature: Signature) -> Box:
        """The same box in the numbers that the model sees."""
        if not any(tensor.is_normalized for tensor in signature.inputs):
            return self
        scaling = scalings(signature.inputs)

        def normalized(end: Rationals) -> Rationals:
            texts = [
                text if "inf" in text else str((Fraction(text) - mean) / std)
                for text, (mean, std) in zip(end.text.tolist(), scaling, strict=True)
            ]
            return Rationals.from_text(texts)

        return Box(normalized(self.lower), normalized(self.upper), self.lower_open, self.upper_open)


def _tightest(places: Ints, strict: Bools, values: Rationals, size: int) -> tuple[Ints, Bools, Rationals]:
    """Of several bounds in one place, those with the tightest value. Places from `size` on are upper ends."""
    sign = np.where(places < size, 1, -1)
    order = np.lexsort((sign * values.nearest, places))
    best = np.zeros(2 * size, np.int64)
    best[places[order]] = order
    # Bounds that share their nearest float are told apart exactly.
    while (tighter := (excess := sign * values.compare(values[best[places]])) > 0).any():
        best[places[tighter]] = np.flatnonzero(tighter)
    return places[excess == 0], strict[excess == 0], values[excess == 0]


@dataclass(frozen=True, slots=True)
class _Cover:
    """Boxes whose union contains a formula's points, and equals them if `exact`."""

    boxes: list[Box]
    exact: bool


def boxes_around(terms: Sequence[Formula], size: int) -> tuple[tuple[Box, ...], list[Formula]]:
    """Non-empty boxes around the conjunction of simplified `terms`, and the terms that they do not capture."""

    def combine(node: Formula, covers: list[_Cover | None]) -> _Cover | None:
        pairs = list(zip(children(node), covers, strict=True))
        if isinstance(node, And):
            boxes, loose = _intersect(pairs, size)
            return _Cover(boxes, not loose)
        if isinstance(node, Or):
            if len(pairs) * size > 8 * _MOST_BOUNDS:
                return _Cover([Box.meeting([], size)], False)
            parts = [cover or _leaf_cover(term, size) for term, cover in pairs]
            boxes = list(dict.fromkeys(box for part in parts for box in part.boxes))
            return _Cover(boxes, all(part.exact for part in parts))
        return None  # A leaf waits for its parent, which makes one box of all its leaves.

    boxes, loose = _intersect(list(zip(terms, fold(terms, combine), strict=True)), size)
    return tuple(boxes), loose


def _leaf_cover(leaf: Formula, size: int) -> _Cover:
    boxes, loose = _intersect([(leaf, None)], size)
    return _Cover(boxes, not loose)


def _intersect(terms: list[tuple[Formula, _Cover | None]], size: int) -> tuple[list[Box], list[Formula]]:
    """Boxes around the conjunction of `terms`, and the terms that they do not capture exactly."""
    plain = [term for term, _ in terms if isinstance(term, Atom) and len(term.margin.terms) == 1]
    loose: list[Formula] = [term for term, _ in terms if isinstance(term, Atom) and len(term.margin.terms) > 1]
    bounds = [term for term, _ in terms if isinstance(term, Bounds)]
    boxes = _non_empty([Box.meeting([*bounds, Bounds.of(plain)] if plain else bounds, size)])
    for term, cover in terms:
        if cover is None:
            continue
        others = cover.boxes
        too_many = len(boxes) > 1 and len(boxes) * len(others) > min(_MOST_BOXES, _MOST_BOUNDS // size)
        if too_many and others:
            others = [_hull(others)]
        if too_many or not cover.exact:
            loose.append(term)
        limits = [box.bounds() for box in others]
        # The hull around the outside of a box has no limits, and meeting it would only copy every box.
        if len(limits) != 1 or limits[0].variables.size:
            boxes = _non_empty([Box.meeting([a, b], size) for a in map(Box.bounds, boxes) for b in limits])
    return boxes, loose


def _non_empty(boxes: list[Box]) -> list[Box]:
    return [box for box in boxes if not box.empty_inputs().any()]


def _hull(boxes: list[Box]) -> Box:
    """The smallest box around `boxes`. Each end is exactly one of theirs, since reports and exports show it."""
    lower, lower_open = _outermost([box.lower for box in boxes], [box.lower_open for box in boxes], outward=-1)
    upper, upper_open = _outermost([box.upper for box in boxes], [box.upper_open for box in boxes], outward=1)
    return Box(lower, upper, lower_open, upper_open)


def _outermost(ends: list[Rationals], open_flags: list[Bools], outward: int) -> tuple[Rationals, Bools]:
    """For each input, the end that lies furthest out, and whether every box that reaches it excludes it."""
    best, best_is_open = ends[0], open_flags[0]
    for end, is_open in zip(ends[1:], open_flags[1:], strict=True):
        excess = outward * end.compare(best)
        is_wider = (excess > 0) | ((excess == 0) & ~is_open)
        best = Rationals(np.where(is_wider, end.text, best.text), np.where(is_wider, end.nearest, best.nearest))
        best_is_open = np.where(is_wider, is_open, best_is_open)
    return best, best_is_open
