"""Formulas over affine comparisons, and the one walk that every pass uses.

A formula is a DAG. Nodes compare by identity, so no operation recurses or visits a shared node twice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import assert_never

import numpy as np

from propc.speclang.affine import FIRST_OUTPUT, ONE, Affine
from propc.speclang.errors import Span
from propc.speclang.numbers import Bools, Ints, Rationals


@dataclass(frozen=True, slots=True, eq=False)
class Atom:
    """`margin > 0` if `strict`, else `margin >= 0`."""

    margin: Affine
    strict: bool
    span: Span | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Bounds:
    """A conjunction of plain bounds, in arrays because there may be millions."""

    variables: Ints
    is_upper: Bools
    strict: Bools
    values: Rationals
    span: Span | None = None

    @staticmethod
    def of(atoms: Sequence[Atom]) -> Bounds:
        """From comparisons of one variable each."""
        terms = [atom.margin.terms[0] for atom in atoms]
        return Bounds(
            variables=np.array([variable for variable, _ in terms], np.int64),
            is_upper=np.array([coefficient < 0 for _, coefficient in terms], np.bool_),
            strict=np.array([atom.strict for atom in atoms], np.bool_),
            values=Rationals.of(-atom.margin.constant / atom.margin.terms[0][1] for atom in atoms),
        )

    @staticmethod
    def between(ends: Rationals, strict: Bools | None = None) -> Bounds:
        """From every input's lower end, followed by every upper end."""
        size = len(ends) // 2
        strict = np.zeros(2 * size, np.bool_) if strict is None else strict
        return Bounds(np.tile(np.arange(size), 2), np.repeat([False, True], size), strict, ends)

    @staticmethod
    def join(parts: Sequence[Bounds]) -> Bounds:
        if len(parts) == 1:
            return parts[0]
        return Bounds(
            np.concatenate([part.variables for part in parts]),
            np.concatenate([part.is_upper for part in parts]),
            np.concatenate([part.strict for part in parts]),
            Rationals.join([part.values for part in parts]),
        )

    def take(self, chosen: Ints | Bools | slice) -> Bounds:
        columns = self.variables[chosen], self.is_upper[chosen], self.strict[chosen]
        return Bounds(*columns, self.values[chosen], self.span)

    def atoms(self) -> tuple[Atom, ...]:
        columns = self.variables.tolist(), self.is_upper.tolist(), self.strict.tolist()
        margins = (
            (Affine(((variable, -ONE),), value) if is_upper else Affine(((variable, ONE),), -value), strict)
            for variable, is_upper, strict, value in zip(*columns, self.values.fractions(), strict=True)
        )
        return tuple(Atom(margin, strict, self.span) for margin, strict in margins)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class And:
    terms: tuple[Formula, ...]
    span: Span | None = None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Or:
    terms: tuple[Formula, ...]
    span: Span | None = None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Not:
    operand: Formula
    span: Span | None = None


Formula = Atom | Bounds | And | Or | Not
TRUE, FALSE = And(()), Or(())


def children(node: Formula) -> tuple[Formula, ...]:
    if isinstance(node, (And, Or)):
        return node.terms
    return (node.operand,) if isinstance(node, Not) else ()


def nodes(roots: Iterable[Formula]) -> Iterator[Formula]:
    """Every distinct node once, children first, left to right."""
    seen: set[Formula] = set()
    stack: list[tuple[Formula | None, Iterator[Formula]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for child in pending:
            if child not in seen:
                seen.add(child)
                if below := children(child):
                    stack.append((child, iter(below)))
                    break
                yield child
        else:
            stack.pop()
            if parent is not None:
                yield parent


def fold[T](roots: Sequence[Formula], combine: Callable[[Formula, list[T]], T]) -> list[T]:
    """Each root's value, where a node's value is `combine(node, its children's values)`."""
    values: dict[Formula, T] = {}
    for node in nodes(roots):
        values[node] = combine(node, [values[child] for child in children(node)])
    return [values[root] for root in roots]


def conjuncts(formula: Formula) -> tuple[Formula, ...]:
    return formula.terms if isinstance(formula, And) else (formula,)


def _below(formula: Formula) -> Iterable[Formula]:
    return nodes([formula]) if children(formula) else [formula]


def reads_outputs(formula: Formula) -> bool:
    return any(
        node.margin.reads_outputs if isinstance(node, Atom) else node.variables.max() >= FIRST_OUTPUT
        for node in _below(formula)
        if isinstance(node, Atom | Bounds)
    )


def reads_data(formula: Formula) -> bool:
    return any(isinstance(node, Atom) and node.margin.reads_data for node in _below(formula))


def map_leaves(formulas: Sequence[Formula], change: Callable[[Atom | Bounds], Formula]) -> list[Formula]:
    def combine(node: Formula, terms: list[Formula]) -> Formula:
        if isinstance(node, Atom | Bounds):
            return change(node)
        return Not(terms[0], node.span) if isinstance(node, Not) else type(node)(tuple(terms), node.span)

    return fold(formulas, combine)


def push_negations(formula: Formula) -> Formula:
    """An equivalent formula, with the same margin, that has no `Not`."""
    order = list(nodes([formula]))
    if not any(isinstance(node, Not) for node in order):
        return formula
    # Parents first, to learn which polarities are needed: complementing `Bounds` is costly.
    wanted = {(formula, False)}
    for node in reversed(order):
        for negated in (False, True):
            if (node, negated) in wanted:
                wanted.update((child, negated != isinstance(node, Not)) for child in children(node))
    built: dict[tuple[Formula, bool], Formula] = {}
    for node in order:
        for negated in (False, True):
            if (node, negated) in wanted:
                terms = tuple(built[child, negated != isinstance(node, Not)] for child in children(node))
                built[node, negated] = _rebuild(node, negated, terms)
    return built[formula, False]


def complement(formula: Formula) -> Formula:
    """The formula that holds exactly where `formula` fails, ties included."""
    return push_negations(Not(formula))


def _rebuild(node: Formula, negated: bool, terms: tuple[Formula, ...]) -> Formula:
    match node:
        case Atom():
            return _opposite(node) if negated else node
        case Bounds():
            return Or(tuple(map(_opposite, node.atoms())), node.span) if negated else node
        case And():
            return (Or if negated else And)(terms, node.span)
        case Or():
            return (And if negated else Or)(terms, node.span)
        case Not():
            return terms[0]
        case _:
            assert_never(node)


def _opposite(atom: Atom) -> Atom:
    # Ties change sides: the complement of m >= 0 is -m > 0.
    return Atom(-atom.margin, not atom.strict, atom.span)
