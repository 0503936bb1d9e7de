"""What a property says of the inputs beyond their boxes, as a disjunctive program.

That is the region's coupled condition, and the requirements' *guards*: comparisons of inputs alone inside an `and` or
an `or`, such as the left side of an `implies`. No weight moves these, so they must not stand in for a margin. They are
constraints on where the margin is taken.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import Case, CompiledProperty, CompiledSpec, Requirement
from propc.compiler.passes import Simplifier
from propc.speclang.formula import TRUE, And, Atom, Formula, Or, children, complement, fold
from propc.speclang.numbers import Bools, Floats, Ints

_MOST_CONTEXTS = 256


def without_condition(prop: CompiledProperty) -> CompiledProperty:
    """The same requirements on the region's whole boxes. Its goals are the requirements themselves."""
    cases = (Case(replace(case.region, condition=TRUE), case.requirements) for case in prop.cases)
    return replace(prop, cases=tuple(cases), source=None)


class Circuits(NamedTuple):
    """One case of a property, in two parts."""

    goals: Circuit  # The requirements alone.
    region: Circuit | None  # The condition, then its part in each of the guards' contexts. None for plain boxes.

    @staticmethod
    def of(prop: CompiledProperty) -> Circuits:
        (case,), plain = prop.cases, without_condition(prop)
        goals = Circuit.of(CompiledSpec((plain,), None, ()))
        has_guards = guards_of(goals).any()
        if case.region.condition is TRUE and not has_guards:
            return Circuits(goals, None)
        contexts = _contexts(plain.cases[0].goals) if has_guards else []
        parts = [case.region.condition, *(And((case.region.condition, context)) for context in contexts)]
        as_goals = Case(plain.cases[0].region, tuple(map(Requirement, parts)))
        return Circuits(goals, Circuit.of(CompiledSpec((replace(plain, cases=(as_goals,)),), None, ())))

    @property
    def shape(self) -> object:
        """Cases of equal shape differ only in their numbers."""
        return self.goals.gates, self.region and (self.region.gates, guards_of(self.goals).tobytes())


def guards_of(goals: Circuit) -> Bools:
    """By row."""
    is_guard = np.isin(np.arange(goals.gates.leaves), [child for gate in goals.gates.children for child in gate])
    is_guard[goals.entry_rows[goals.entry_columns >= goals.input_size]] = False
    return is_guard


def _contexts(requirements: Sequence[Formula]) -> list[Formula]:
    """The sets of inputs on which the guards leave it to some comparison of outputs. An attack must try each."""
    simplify = Simplifier()

    def combine(node: Formula, below: list[list[Formula]]) -> list[Formula]:
        if isinstance(node, Atom):
            return [TRUE] if node.margin.reads_outputs else []
        guards = tuple(child for child, contexts in zip(children(node), below, strict=True) if not contexts)
        inner = distinct(below)
        if not guards or not inner:
            return inner
        undecided = complement(Or(guards)) if isinstance(node, Or) else And(guards)
        return [simplify(And((undecided, context))) for context in inner]

    def distinct(lists: list[list[Formula]]) -> list[Formula]:
        return list(dict.fromkeys(context for contexts in lists for context in contexts))[:_MOST_CONTEXTS]

    return distinct(fold(requirements, combine))


def member_offsets(circuits: Iterable[Circuit]) -> Floats:
    """[members, rows], case after case."""
    parts = []
    for circuit in circuits:
        offsets = np.tile(circuit.offsets.nearest, (len(circuit.members.roots) if circuit.members else 1, 1))
        if circuit.members:
            offsets[:, circuit.members.rows] += circuit.members.offsets()
        parts.append(offsets)
    return np.concatenate(parts)


class Program(NamedTuple):
    """And/or formulas over constraints `row >= 0`. Nodes are the rows and then the gates, each after its children."""

    row_starts: Ints  # The rows' entries, in compressed sparse row form.
    columns: Ints
    first_model_row: int
    is_or: Bools  # [nodes]
    child_starts: Ints  # [nodes + 1]
    children: Ints
    below_starts: Ints  # [formulas + 1]
    below: Ints  # Each formula's nodes in ascending order, which ends with its root.


class Constraints:
    """The program for cases of one shape. Its variables are the inputs `x` and a level `t`, which is minimised.

    A goal's margin is at most `t` exactly where its formula fails with each row `r` replaced by `r - t`. So the lowest
    such `t` in the region is the goal's lowest margin there.

    | Rows | Say | Numbers |
    | --- | --- | --- |
    | The objective | `t >= slopes @ x` | Dense, given for each cell |
    | The region's | They hold | Sparse, in `entries` and `offsets` |
    | The guards | They fail | The same. Their coefficients of `t` are zero, at `guard_levels` in `entries` |
    | The model's | `t >= slopes @ x + offset` | Dense, given for each cell |

    The formulas are first the `parts`, which are the region and its contexts under the objective, and then the goals.
    """

    def __init__(self, cases: Sequence[Circuits]) -> None:
        goals = [case.goals for case in cases]
        regions = [case.region for case in cases if case.region]
        self.inputs = goals[0].input_size
        self.is_guard = guards_of(goals[0])
        self.parts = len(regions[0].gates.roots)

        first_guard = 1 + regions[0].gates.leaves
        self._node_of_row = first_guard + np.argsort(np.argsort(~self.is_guard, kind="stable"))
        self.guard_rows = self._node_of_row[self.is_guard]
        self.offsets = np.hstack([member_offsets(regions), -member_offsets(goals)[:, self.is_guard]])  # By member.
        self.strict = np.array(
            [np.append(region.strict, ~own.strict[self.is_guard]) for region, own in zip(regions, goals, strict=True)]
        )  # By case.

        # An entry's key is its place in the dense matrix.
        width, first_model_row = self.inputs + 1, first_guard + len(self.guard_rows)
        rows = first_guard + len(self.is_guard)
        sparse = [self._sparse_entries(region, own) for region, own in zip(regions, goals, strict=True)]
        level_keys = self.guard_rows * width + self.inputs
        keys = np.unique(np.concatenate([level_keys, *(own_keys for own_keys, _ in sparse)]))
        self.guard_levels = np.searchsorted(keys, level_keys)
        self.entries = np.zeros((len(cases), len(keys)))  # By case.
        for entries, (own_keys, numbers) in zip(self.entries, sparse, strict=True):
            entries[np.searchsorted(keys, own_keys)] = numbers
        keys = np.concatenate([np.arange(width), keys, np.arange(first_model_row * width, rows * width)])

        is_or, operands, roots = self._gates(regions[0], goals[0], rows)
        below = [_below(operands, root) for root in roots]
        self.program = Program(
            row_starts=np.searchsorted(keys, np.arange(rows + 1) * width),
            columns=keys % width,
            first_model_row=first_model_row,
            is_or=np.array(is_or),
            child_starts=np.cumsum([0, *map(len, operands)]),
            children=np.array([child for gate in operands for child in gate]),
            below_starts=np.cumsum([0, *map(len, below)]),
            below=np.concatenate(below),
        )
        self.region_nodes = below[0]
        self.part_nodes = np.array(roots[: self.parts])
        self.input_nodes = np.unique(np.concatenate([self.guard_rows, *below[: self.parts]]))
        # [goals, rows of the goals' circuit]
        self.reads = np.array([np.isin(self._node_of_row, nodes) for nodes in below[self.parts :]])

    def _sparse_entries(self, region: Circuit, goals: Circuit) -> tuple[Ints, Floats]:
        """The keys and numbers of the region's rows and the negated guards."""
        of_guard = self.is_guard[goals.entry_rows]
        rows = np.append(1 + region.entry_rows, self._node_of_row[goals.entry_rows[of_guard]])
        columns = np.append(region.entry_columns, goals.entry_columns[of_guard])
        return rows * (self.inputs + 1) + columns, np.append(region.entries.nearest, -goals.entries.nearest[of_guard])

    def _gates(self, region: Circuit, goals: Circuit, rows: int) -> tuple[list[bool], list[list[int]], list[int]]:
        """Each node's kind and children, and each formula's root."""
        is_or, operands = [False] * rows, [list[int]() for _ in range(rows)]

        def add(is_disjunction: bool, nodes: list[int]) -> int:
            is_or.append(is_disjunction)
            operands.append(nodes)
            return len(operands) - 1

        def copy(circuit: Circuit, nodes: list[int], *, negated: bool) -> list[int]:
            for is_disjunction, gate in zip(circuit.gates.is_or, circuit.gates.children, strict=True):
                nodes.append(add(is_disjunction != negated, [nodes[child] for child in gate]))
            return [nodes[root] for root in circuit.gates.roots]

        parts = copy(region, list(range(1, 1 + region.gates.leaves)), negated=False)
        failures = copy(goals, self._node_of_row.tolist(), negated=True)
        roots = [add(False, [0, part]) for part in parts] + [add(False, [parts[0], failure]) for failure in failures]
        return is_or, operands, roots


def _below(operands: Sequence[Sequence[int]], root: int) -> Ints:
    seen, pending = {root}, [root]
    while pending:
        new = set(operands[pending.pop()]) - seen
        seen |= new
        pending += new
    return np.array(sorted(seen))
