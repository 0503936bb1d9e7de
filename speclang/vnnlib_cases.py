"""Sorts a query's assertions into regions and what is required on them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT, ONE, Affine
from propc.speclang.family import Family, Table
from propc.speclang.formula import And, Atom, Bounds, Formula, Not, Or, reads_outputs
from propc.speclang.numbers import Ints
from propc.speclang.spec import Property, Signature, Variant
from propc.speclang.vnnlib_runs import Disjuncts

OutputSemantics = Literal["unsafe", "safe"]

_FEWEST_MEMBERS, _MOST_VARIANTS = 16, 32


def to_properties(
    name: str, signature: Signature, assertions: Sequence[Formula | Disjuncts], semantics: OutputSemantics
) -> tuple[Property, ...]:
    """One property; or, for an `or` whose disjuncts bring their own regions, a family or a property for each."""
    region, outcome, choice = _sorted_out(assertions)

    def variant(assumed: Sequence[Formula] = (), stated: Sequence[Formula] = ()) -> Variant:
        outputs = And((*outcome, *stated))
        return Variant(And((*region, *assumed)), outputs if semantics == "safe" else Not(outputs))

    if choice is None:
        return (Property(name, signature, (variant(),)),)
    if batch := _as_family(choice):
        return (Property(name, signature, tuple(variant(*_separate(term)) for term in batch[0]), family=batch[1]),)
    cases = enumerate(map(_separate, (choice if isinstance(choice, Or) else choice.formula()).terms), 1)
    return tuple(Property(f"{name}_case_{number}", signature, (variant(*case),)) for number, case in cases)


def _sorted_out(
    assertions: Sequence[Formula | Disjuncts],
) -> tuple[list[Formula], list[Formula], Or | Disjuncts | None]:
    """The conjuncts on inputs alone, the others, and apart from these the first `or` of regions with outcomes."""
    region: list[Formula] = []
    outcome: list[Formula] = []
    choice: Or | Disjuncts | None = None
    for assertion in assertions:
        if choice is None and isinstance(assertion, Disjuncts):
            on_inputs = assertion.bounds.variables < FIRST_OUTPUT
            if not on_inputs.all() and np.logical_or.reduceat(on_inputs, assertion.ends[:-1]).all():
                choice = assertion
                continue
        assumed, stated = _separate(assertion.formula() if isinstance(assertion, Disjuncts) else assertion)
        if choice is None:
            choice = next((term for term in stated if isinstance(term, Or) and all(map(_has_region, term.terms))), None)
        region += assumed
        outcome += [term for term in stated if term is not choice]
    return region, outcome, choice


def _has_region(formula: Formula) -> bool:
    return bool(formula.variables.min() < FIRST_OUTPUT if isinstance(formula, Bounds) else _separate(formula)[0])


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


def _as_disjuncts(choice: Or) -> Disjuncts | None:
    parts = []
    for term in choice.terms:
        if (bounds := _as_bounds(term)) is None:
            return None
        parts.append(bounds)
    return Disjuncts.of(parts)


def _layouts(disjuncts: Disjuncts) -> list[Ints] | None:
    """The disjuncts that differ only in their limits, by first appearance. None if there are too many kinds."""
    bounds, starts, sizes = disjuncts.bounds, disjuncts.ends[:-1], np.diff(disjuncts.ends)
    kinds = 4 * bounds.variables + (2 * bounds.is_upper.view(np.int8) + bounds.strict)
    groups: list[Ints] = []
    pending = np.ones(len(disjuncts), np.bool_)
    while pending.any():
        if len(groups) == _MOST_VARIANTS:
            return None
        size = sizes[pending.argmax()]
        alike = np.flatnonzero(pending & (sizes == size))
        rows = sliding_window_view(kinds, size)[starts[alike]]
        groups.append(alike[(rows == rows[0]).all(axis=1)])
        pending[groups[-1]] = False
    return groups


def _as_family(choice: Or | Disjuncts) -> tuple[list[Formula], Family] | None:
    """Many conjunctions of plain bounds, in few layouts, as a formula for each layout and a row for each.

    A row holds the number of its layout, then the limits: on inputs before outputs, lower before upper.
    """
    disjuncts = _as_disjuncts(choice) if isinstance(choice, Or) else choice
    if disjuncts is None or len(disjuncts) < _FEWEST_MEMBERS or (groups := _layouts(disjuncts)) is None:
        return None
    values, shape = disjuncts.bounds.values, (len(disjuncts), 1 + np.diff(disjuncts.ends).max())
    if shape[0] * shape[1] > 8 * (len(disjuncts) + len(values)):
        return None
    text, nearest, formulas = np.empty(shape, object), np.zeros(shape), []
    for number, members in enumerate(groups):
        first = disjuncts.disjunct(members[0])
        order = np.lexsort((first.variables, first.is_upper, first.variables >= FIRST_OUTPUT))
        places, end = disjuncts.ends[members, None] + order, 1 + len(order)
        text[members, 0], text[members, 1:end], text[members, end:] = str(number), values.text[places], "0"
        nearest[members, 0], nearest[members, 1:end] = number, values.nearest[places]
        formulas.append(_with_blanks(first, order))
    return formulas, Family(Table((text,), (nearest,)), nearest[:, 0].astype(np.int64))


def _with_blanks(bounds: Bounds, order: Ints) -> Formula:
    atoms = []
    for column, place in enumerate(order.tolist(), FIRST_DATUM + 1):
        margin = Affine(((int(bounds.variables[place]), ONE), (column, -ONE)))
        atoms.append(Atom(-margin if bounds.is_upper[place] else margin, bool(bounds.strict[place]), bounds.span))
    return And(tuple(atoms))
