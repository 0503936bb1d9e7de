"""The propositional part of a claim: a formula as written, brought to clauses over rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from propc.speclang.affine import Affine
from propc.speclang.formula import And, Atom, Bounds, Formula, Not, Or, conjuncts, fold
from propc.speclang.frozen import Sealed
from propc.speclang.numbers import Floats, Ints

# An `or` is multiplied out over its `and`s while it stays this small. Past that, one branch must hold alone.
_MOST_CLAUSES, _MOST_ROWS = 32, 1 << 16


def both_ways(formula: Formula) -> tuple[Formula, Formula]:
    """The formula and its complement, flattened, with `Not` left only directly above `Bounds`."""

    def combine(node: Formula, terms: list[tuple[Formula, Formula]]) -> tuple[Formula, Formula]:
        if isinstance(node, Atom):
            return node, Atom(-node.margin, not node.strict)
        if isinstance(node, Bounds):
            return node, Not(node)
        if isinstance(node, Not):
            return terms[0][1], terms[0][0]
        own, dual = (And, Or) if isinstance(node, And) else (Or, And)
        return _joined(own, (holds for holds, _ in terms)), _joined(dual, (fails for _, fails in terms))

    return fold([formula], combine)[0]


def conjunction_terms(formula: Formula) -> tuple[Formula, ...]:
    """The terms of the flattened formula. A region has thousands of plain ones, whose complements nobody needs."""
    terms, pending = dict[Formula, None](), [formula]
    seen: set[Formula] = set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, And):
            pending += reversed(node.terms)
        else:
            terms |= dict.fromkeys([node] if isinstance(node, Atom | Bounds) else conjuncts(both_ways(node)[0]))
    return tuple(terms)


def _joined(kind: type[And] | type[Or], terms: Iterable[Formula]) -> Formula:
    flat = dict.fromkeys(part for term in terms for part in (term.terms if isinstance(term, kind) else [term]))
    return next(iter(flat)) if len(flat) == 1 else kind(tuple(flat))


@dataclass(frozen=True, eq=False)
class _Choice:
    options: tuple[_Conjunction, ...]


_Clause = frozenset[int]
_Conjunction = tuple[_Clause | _Choice, ...]


class Logic(Sealed):
    """Each goal as a conjunction of items. An item is a clause, which is a disjunction of rows, or a choice between
    conjunctions of earlier items. Rows and clauses are sorted, so their numbers do not depend on the order of writing.
    """

    def __init__(self, goals: Sequence[Formula], rewrite: Callable[[Affine], Affine], rounds: bool = False) -> None:
        """If the formula `rounds`, a comparison does not hold just because its variables cancel."""
        self._rounds = rounds
        self._rewrite, self._rows, self._choices = rewrite, dict[tuple[Affine, bool], int](), list[_Choice]()
        conjunctions = fold(goals, self._conjunction)
        used = {item for conjunction in conjunctions for item in conjunction}
        for choice in reversed(self._choices):
            used.update(item for option in choice.options for item in option if choice in used)
        clauses, choices = [c for c in used if isinstance(c, frozenset)], [c for c in self._choices if c in used]
        needed = {row for clause in clauses for row in clause}
        rows = (row for row, number in self._rows.items() if number in needed)
        self.rows = tuple(sorted(rows, key=lambda row: (row[0].terms, row[0].constant, row[1])))
        place = {self._rows[row]: number for number, row in enumerate(self.rows)}
        members = {clause: sorted(place[row] for row in clause) for clause in clauses}
        clauses.sort(key=members.__getitem__)
        self.clauses = tuple(np.array(members[clause], np.int64) for clause in clauses)
        numbers = {item: number for number, item in enumerate([*clauses, *choices])}

        def numbered(conjunction: _Conjunction) -> Ints:
            return np.array(sorted(numbers[item] for item in conjunction), np.int64)

        self.choices = tuple(tuple(map(numbered, choice.options)) for choice in choices)
        self.goals = tuple(map(numbered, conjunctions))

    def floors(self, by_clause: Floats) -> Floats:
        """Lower bounds on the goals' margins from those on the clauses', with a column for each domain."""
        items = np.concatenate([by_clause, np.empty((len(self.choices), by_clause.shape[1]))])
        for place, options in enumerate(self.choices, len(self.clauses)):
            items[place] = np.max([items[option].min(axis=0, initial=np.inf) for option in options], axis=0)
        return np.array([items[goal].min(axis=0, initial=np.inf) for goal in self.goals])

    def _conjunction(self, node: Formula, terms: list[_Conjunction]) -> _Conjunction:
        if isinstance(node, Atom):
            return self._row(node.margin, node.strict)
        if isinstance(node, Not):
            assert isinstance(node.operand, Bounds)
            return self._disjunction([self._row(-atom.margin, not atom.strict) for atom in node.operand.atoms()])
        if isinstance(node, Or):
            return self._disjunction(terms)
        if isinstance(node, Bounds):
            terms = [self._row(atom.margin, atom.strict) for atom in node.atoms()]
        return tuple(dict.fromkeys(item for term in terms for item in term))

    def _row(self, written: Affine, strict: bool) -> _Conjunction:
        margin = self._rewrite(written)
        is_met = margin.constant > 0 or (margin.constant == 0 and not strict)
        if margin.terms or (is_met and self._rounds and written.terms):
            return (frozenset([self._rows.setdefault((margin, strict), len(self._rows))]),)
        return () if is_met else (frozenset(),)

    def _disjunction(self, parts: list[_Conjunction]) -> _Conjunction:
        if not all(parts):
            return ()
        product: list[set[int]] = [set()]
        rest = []
        for part in sorted(parts, key=len):
            clauses = [item for item in part if isinstance(item, frozenset)]
            count = len(product) * len(part)
            rows = count * (len(product[0]) + max(map(len, clauses), default=0))
            if len(clauses) < len(part) or count > max(_MOST_CLAUSES, len(part)) or (part[1:] and rows > _MOST_ROWS):
                rest.append(part)
            elif len(part) == 1:
                for clause in product:
                    clause.update(clauses[0])
            else:
                product = [left | right for left in product for right in clauses]
        expanded = tuple(dict.fromkeys(map(frozenset, product)))
        if not rest:
            return expanded
        self._choices.append(_Choice((expanded, *rest) if product[0] else tuple(rest)))
        return (self._choices[-1],)
