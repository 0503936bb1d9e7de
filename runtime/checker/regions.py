"""Boxes that hold every input that meets an assumption."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.family import Table
from propc.speclang.formula import And, Atom, Bounds, Formula, Or, children, fold
from propc.speclang.frozen import Sealed
from propc.speclang.numbers import Floats, Ints
from propc.speclang.spec import Signature

_MOST_BOXES, _MOST_ENDS = 4096, 1 << 23  # Past either, a product of unions gives way to a hull.

_CHUNK_ENDS = 1 << 16


class Box(NamedTuple):
    """It holds the points within `ends` that meet all `limits`, and `ends` are those limits rounded outward."""

    ends: Floats  # Lower and upper, by inputs by members, in the model's numbers.
    limits: tuple[Atom | Bounds, ...]


class _Cover(NamedTuple):
    boxes: list[Box]
    is_exact: bool


def equal_inputs(terms: Sequence[Formula], signature: Signature) -> Ints:
    """For each input, the first that the conjunction of `terms` forces to the same value for the model."""
    at_least = set()
    for term in terms:
        if isinstance(term, Atom) and len(term.margin.terms) == 2 and not (term.strict or term.margin.constant):
            (a, weight), (b, other) = term.margin.terms
            if weight == -other and b < FIRST_OUTPUT and signature.scaling(a) == signature.scaling(b):
                at_least.add((a, b) if weight > 0 else (b, a))
    pairs, shared = [(a, b) for a, b in at_least if (b, a) in at_least], np.arange(signature.input_size)
    while pairs and (shared[[a for a, _ in pairs]] != shared[[b for _, b in pairs]]).any():
        for a, b in sorted(pairs):
            shared[b] = min(shared[a], shared[b])
    return shared


class Regions(Sealed):
    """For some members of a family at once. A plain property is a family of one, with no `table`."""

    def __init__(self, signature: Signature, shared: Ints, table: Table | None, members: Ints) -> None:
        self._signature, self._shared, self._table, self._members = signature, shared, table, members
        self._mean, self._std = (
            np.concatenate([np.resize(np.array(getattr(t, name), np.float64), t.size) for t in signature.inputs])
            for name in ("mean", "std")
        )

    def rewritten(self, form: Affine) -> Affine:
        """Over the numbers that the model sees, with one input for all that are equal."""
        if any(variable < FIRST_OUTPUT and self._shared[variable] != variable for variable, _ in form.terms):
            form = form.substituted(lambda v: Affine.variable(int(self._shared[v])) if v < FIRST_OUTPUT else None)
        return self._signature.for_model(form)

    def estimate(self, form: Affine) -> tuple[Floats, Floats]:
        """Each member's value of a form over data alone, and a bound on its error."""
        if self._table and form.terms:
            value, error = self._table.estimate(form)
            return value[self._members], error[self._members]
        value = np.full(len(self._members), float(form.constant))
        return value, np.abs(value) * 2.0**-51 + 1e-290

    def filled(self, form: Affine, member: int) -> Affine:
        return self._table.fill(form, member) if self._table else form

    def around(self, terms: Sequence[Formula]) -> tuple[list[Box], list[Formula]]:
        """Boxes around the conjunction of `terms`, and those of them that the boxes do not express."""

        def combine(node: Formula, covers: list[_Cover | None]) -> _Cover | None:
            pairs = list(zip(children(node), covers, strict=True))
            if isinstance(node, And):
                return self._cover(pairs)
            if isinstance(node, Or) and len(pairs) * len(self._shared) <= 8 * _MOST_ENDS:
                parts = [cover or self._cover([(term, None)]) for term, cover in pairs]
                boxes = {id(box): box for part in parts for box in part.boxes}
                return _Cover(list(boxes.values()), all(part.is_exact for part in parts))
            return None

        compound: list[Formula] = [term for term in terms if isinstance(term, And | Or)]
        covers = dict(zip(compound, fold(compound, combine), strict=True))
        return self._meet([(term, covers.get(term)) for term in terms])

    def exact_ends(self, box: Box, member: int) -> dict[tuple[int, bool], tuple[Fraction, bool]]:
        """By input and whether it is the upper one: the tightest limit, and whether that is strict."""
        ends: dict[tuple[int, bool], tuple[Fraction, bool]] = {}
        for atom in (a for limit in box.limits for a in (limit.atoms() if isinstance(limit, Bounds) else [limit])):
            margin = self.filled(self.rewritten(atom.margin), member)
            ((variable, weight),) = margin.terms
            new = -margin.constant / abs(weight), atom.strict  # An upper limit is kept negated.
            ends[variable, weight < 0] = max(new, ends.get((variable, weight < 0), new))
        return {key: (-value if key[1] else value, strict) for key, (value, strict) in ends.items()}

    def _cover(self, terms: list[tuple[Formula, _Cover | None]]) -> _Cover:
        boxes, loose = self._meet(terms)
        return _Cover(boxes, not loose)

    def _meet(self, terms: list[tuple[Formula, _Cover | None]]) -> tuple[list[Box], list[Formula]]:
        limits = tuple(term for term, _ in terms if isinstance(term, Atom | Bounds) and _is_limit(term))
        taken = set(limits)
        loose = [term for term, cover in terms if cover is None and term not in taken]
        boxes = [Box(self._ends(limits), limits)]
        for term, cover in terms:
            if cover is None:
                continue
            others, most = cover.boxes, min(_MOST_BOXES, _MOST_ENDS // len(self._shared))
            if too_many := len(boxes) > 1 and len(boxes) * len(others) > most:
                ends = np.array([box.ends for box in others])
                others = [Box(np.stack([ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)]), ())]
            if too_many or not cover.is_exact:
                loose.append(term)
            meetings = (Box(_tighter(a.ends, b.ends), a.limits + b.limits) for a in boxes for b in others)
            boxes = [box for box in meetings if not (box.ends[0] > box.ends[1]).any(axis=0).all()]
        return boxes, loose

    def _ends(self, limits: Sequence[Atom | Bounds]) -> Floats:
        ends = np.full((2, len(self._shared), len(self._members)), -np.inf)  # The upper ones negated, for now.
        plain = [limit for limit in limits if isinstance(limit, Atom) and not limit.margin.reads_data]
        for bounds in [*(limit for limit in limits if isinstance(limit, Bounds)), *([Bounds.of(plain)] * bool(plain))]:
            given, mean, std = bounds.values.nearest, self._mean[bounds.variables], self._std[bounds.variables]
            error = (np.abs(given) + np.abs(mean) + 1e-290) / std * 2.0**-49 + 1e-290
            values = np.where(bounds.is_upper, mean - given, given - mean) / std - error
            places = bounds.is_upper.astype(np.int64), self._shared[bounds.variables]
            np.fmax.at(ends, places, np.where(np.isfinite(values), values, -np.inf)[:, None])
        moving = [limit.margin for limit in limits if isinstance(limit, Atom) and limit.margin.reads_data]
        room = max(1, _CHUNK_ENDS // len(self._members))
        for start in range(0, len(moving), room):
            assert self._table
            forms = [self.rewritten(margin) for margin in moving[start : start + room]]
            firsts = [form.terms[0] for form in forms]  # The one input, which comes before the data.
            rests = [_over_weight(form) for form in forms]
            rest, error = self._table.estimates(rests, self._members)
            lowest = np.where(np.isfinite(-rest - error), -rest - error, -np.inf)
            for (variable, weight), values in zip(firsts, lowest, strict=True):
                np.fmax(end := ends[int(weight < 0), variable], values, out=end)
        ends[1] *= -1
        return ends


def _is_limit(leaf: Atom | Bounds) -> bool:
    if isinstance(leaf, Bounds):
        return bool((leaf.variables < FIRST_OUTPUT).all())
    terms = leaf.margin.split_data()[0].terms
    return len(terms) == 1 and terms[0][0] < FIRST_OUTPUT


def _over_weight(form: Affine) -> Affine:
    """All but its first term, over the size of that term's weight."""
    rest, weight = Affine(form.terms[1:], form.constant), form.terms[0][1]
    return rest if weight in (1, -1) else rest.scaled(1 / abs(weight))


def _tighter(a: Floats, b: Floats) -> Floats:
    return np.stack([np.maximum(a[0], b[0]), np.minimum(a[1], b[1])])
