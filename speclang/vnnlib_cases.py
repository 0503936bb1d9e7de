"""Sorts a query's assertions into regions and what is required on them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT, ONE, Affine
from propc.speclang.family import Family, Table
from propc.speclang.formula import And, Atom, Bounds, Formula, Not, Or, reads_outputs
from propc.speclang.numbers import Ints, Rationals
from propc.speclang.spec import Property, Signature, Variant

OutputSemantics = Literal["unsafe", "safe"]

_FEWEST_MEMBERS, _MOST_VARIANTS = 16, 32


def to_properties(
    name: str, signature: Signature, assertions: Sequence[Formula], semantics: OutputSemantics
) -> tuple[Property, ...]:
    """One property; or, for an `or` whose disjuncts bring their own regions, a family or a property for each."""
    region, outcome = _separate(And(tuple(assertions)))
    choice = next((term for term in outcome if isinstance(term, Or) and all(map(_has_region, term.terms))), None)
    outcome = [term for term in outcome if term is not choice]

    def variant(assumed: Sequence[Formula] = (), stated: Sequence[Formula] = ()) -> Variant:
        outputs = And((*outcome, *stated))
        return Variant(And((*region, *assumed)), outputs if semantics == "safe" else Not(outputs))

    if choice is None:
        return (Property(name, signature, (variant(),)),)
    if batch := _as_family(choice.terms):
        return (Property(name, signature, tuple(variant(*_separate(term)) for term in batch[0]), family=batch[1]),)
    cases = enumerate(map(_separate, choice.terms), 1)
    return tuple(Property(f"{name}_case_{number}", signature, (variant(*case),)) for number, case in cases)


def _has_region(formula: Formula) -> bool:
    return formula.variables.min() < FIRST_OUTPUT if isinstance(formula, Bounds) else bool(_separate(formula)[0])


def _flattened(formula: Formula) -> list[Formula]:
    terms: list[Formula] = []
    pending = [formula]
    while pending:
        node = pending.pop()
        if isinstance(node, And) or (isinstance(node, Or) and len(node.terms) == 1):
            pending.extend(reversed(node.terms))
        else:
            terms.append(node)
    return terms


def _separate(formula: Formula) -> tuple[list[Formula], list[Formula]]:
    """The conjuncts that read inputs alone, and the others."""
    region: list[Formula] = []
    outcome: list[Formula] = []
    for term in _flattened(formula):
        if not reads_outputs(term):
            region.append(term)
        elif isinstance(term, Bounds):
            on_inputs = term.variables < FIRST_OUTPUT
            region += [term.take(on_inputs)] if on_inputs.any() else []
            outcome += term.take(~on_inputs).atoms()
        else:
            outcome.append(term)
    return region, outcome


def _as_bounds(formula: Formula) -> Bounds | None:
    parts = []
    for term in _flattened(formula):
        if isinstance(term, Atom) and [abs(coefficient) for _, coefficient in term.margin.terms] == [1]:
            term = Bounds.of([term])
        if not isinstance(term, Bounds):
            return None
        parts.append(term)
    return Bounds.join(parts)


def _as_family(disjuncts: Sequence[Formula]) -> tuple[list[Formula], Family] | None:
    """Many conjunctions of plain bounds, in few layouts, as a formula for each layout and a row for each.

    A row holds the number of its layout, then the limits: on inputs before outputs, lower before upper.
    """
    if len(disjuncts) < _FEWEST_MEMBERS:
        return None
    groups: dict[bytes, list[tuple[int, Bounds]]] = {}
    for member, disjunct in enumerate(disjuncts):
        if (bounds := _as_bounds(disjunct)) is None or len(groups) > _MOST_VARIANTS:
            return None
        layout = bounds.variables.tobytes() + bounds.is_upper.tobytes() + bounds.strict.tobytes()
        groups.setdefault(layout, []).append((member, bounds))
    shape = len(disjuncts), 1 + max(len(group[0][1].variables) for group in groups.values())
    if shape[0] * shape[1] > 8 * sum(len(group) * (1 + len(group[0][1].variables)) for group in groups.values()):
        return None
    text, nearest, formulas = np.full(shape, "0", object), np.zeros(shape), []
    for number, group in enumerate(groups.values()):
        members, first = [member for member, _ in group], group[0][1]
        order = np.lexsort((first.variables, first.is_upper, first.variables >= FIRST_OUTPUT))
        values = Rationals.join([bounds.values for _, bounds in group])
        text[members, 0], nearest[members, 0] = str(number), number
        for table, part in ((text, values.text), (nearest, values.nearest)):
            table[members, 1 : 1 + len(order)] = part.reshape(len(members), -1)[:, order]
        formulas.append(_with_blanks(first, order))
    return formulas, Family(Table((text,), (nearest,)), nearest[:, 0].astype(np.int64))


def _with_blanks(bounds: Bounds, order: Ints) -> Formula:
    atoms = []
    for column, place in enumerate(order.tolist(), FIRST_DATUM + 1):
        margin = Affine(((int(bounds.variables[place]), ONE), (column, -ONE)))
        atoms.append(Atom(-margin if bounds.is_upper[place] else margin, bool(bounds.strict[place]), bounds.span))
    return And(tuple(atoms))
