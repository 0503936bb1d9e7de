"""Regroups an and/or DAG around clauses, the disjunctions of rows that the kernel bounds as one."""

from dataclasses import dataclass

import numpy as np

from propc.compiler.gates import Gates
from propc.speclang.numbers import Bools, Ints

# An `or` is multiplied out over its `and`s while that stays this small. Beyond, it is bounded by its
# best branch, which is weaker on a box but as complete in the limit.
_MOST_CLAUSES = 32
_MOST_ROWS = 1 << 16

_Clause = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Gate:
    is_or: bool
    children: tuple[_Clause | _Gate, ...]


@dataclass(frozen=True, slots=True)
class Clauses:
    rows: tuple[_Clause, ...]
    gates: Gates  # The same goals, with the clauses as leaves.
    _users: Ints  # The goals above each clause, clause by clause.
    _starts: Ints

    def under(self, goals: Bools) -> Bools:
        """Boxes by clauses: which lie under any of a box's `goals`."""
        return np.logical_or.reduceat(goals[:, self._users], self._starts, axis=1)


def to_clauses(gates: Gates) -> Clauses:
    made: list[_Gate] = []

    def joined(is_or: bool, items: list[_Clause | _Gate]) -> _Clause | _Gate:
        if len(items) > 1:
            made.append(_Gate(is_or, tuple(items)))
        return made[-1] if len(items) > 1 else items[0]

    conjunctions: list[list[_Clause | _Gate]] = [[(row,)] for row in range(gates.leaves)]
    for is_or, children in zip(gates.is_or, gates.children, strict=True):
        parts = [conjunctions[child] for child in children]
        if is_or:
            product, rest = _multiply_out(parts)
            items = product if not rest else [joined(True, [joined(False, p) for p in [product, *rest] if p])]
        else:
            items = list(dict.fromkeys(item for part in parts for item in part))
        conjunctions.append(items if len(items) <= _MOST_ROWS else [joined(False, items)])
    return _number([joined(False, conjunctions[root]) for root in gates.roots], made)


def _multiply_out(parts: list[list[_Clause | _Gate]]) -> tuple[list[_Clause | _Gate], list[list[_Clause | _Gate]]]:
    """The clauses of the disjunction of as many `parts` as fit, and the other parts."""
    product: list[list[int]] = [[]]
    rest = []
    for part in sorted(parts, key=len):
        clauses = [item for item in part if isinstance(item, tuple)]
        count = len(product) * len(part)
        rows = count * (len(product[0]) + max(map(len, clauses), default=0))
        if len(clauses) < len(part) or (len(part) > 1 and rows > _MOST_ROWS) or count > max(_MOST_CLAUSES, len(part)):
            rest.append(part)
        elif len(part) == 1:
            product[0] += clauses[0]  # Parts come shortest first, so the product is still one clause.
        else:
            product = [[*left, *right] for left in product for right in clauses]
    return list(dict.fromkeys(tuple(sorted(set(rows))) for rows in product if rows)), rest


def _number(roots: list[_Clause | _Gate], made: list[_Gate]) -> Clauses:
    users: dict[_Clause | _Gate, set[int]] = {}
    for goal, root in enumerate(roots):
        users.setdefault(root, set()).add(goal)
    for gate in reversed(made):
        for child in gate.children if gate in users else ():
            users.setdefault(child, set()).update(users[gate])
    clauses = [item for item in users if isinstance(item, tuple)]
    used = [gate for gate in made if gate in users]
    numbers = {item: number for number, item in enumerate([*clauses, *used])}
    children = tuple(tuple(numbers[child] for child in gate.children) for gate in used)
    gates = Gates(len(clauses), tuple(g.is_or for g in used), children, tuple(numbers[root] for root in roots))
    starts = np.cumsum([0, *(len(users[clause]) for clause in clauses[:-1])])
    return Clauses(tuple(clauses), gates, np.array([goal for c in clauses for goal in users[c]]), starts)
