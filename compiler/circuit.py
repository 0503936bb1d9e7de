"""Formulas as numbers: a matrix of rows over the model's own values, and an and/or DAG above them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from propc.speclang.affine import FIRST_OUTPUT, ONE, Affine
from propc.speclang.errors import PropcError
from propc.speclang.formula import And, Atom, Formula, Or, nodes
from propc.speclang.limits import MAX_MATRIX_ENTRIES
from propc.speclang.numbers import Array, Bools, Floats, Ints, Rationals, checked
from propc.speclang.spec import Signature


@dataclass(frozen=True, slots=True)
class Level:
    """Independent two-way gates. Each appends a value, the maximum or minimum of two earlier ones."""

    left: Ints
    right: Ints
    is_max: Bools


@dataclass(frozen=True)
class Gates:
    """An and/or DAG. Nodes are numbered leaves first, then gates, and a gate follows its children."""

    leaves: int
    is_or: tuple[bool, ...]
    children: tuple[tuple[int, ...], ...]
    roots: tuple[int, ...]

    @cached_property
    def schedule(self) -> tuple[list[Level], Ints]:
        """The DAG as levels of two-way gates, and where each root's value then lies.

        Pairing the two shallowest operands first keeps the depth logarithmic in the width.
        """
        pairs: list[tuple[int, int, bool]] = []
        by_depth: dict[int, list[int]] = defaultdict(list)
        placed = [(0, leaf) for leaf in range(self.leaves)]
        for is_or, children in zip(self.is_or, self.children, strict=True):
            ready = sorted(placed[child] for child in children)
            while len(ready) > 1:
                (_, left), (depth, right) = heapq.heappop(ready), heapq.heappop(ready)
                by_depth[depth + 1].append(len(pairs))
                heapq.heappush(ready, (depth + 1, self.leaves + len(pairs)))
                pairs.append((left, right, is_or))
            placed.append(ready[0])
        groups = [by_depth[depth] for depth in sorted(by_depth)]
        position = np.arange(self.leaves + len(pairs))
        position[[self.leaves + pair for group in groups for pair in group]] = position[self.leaves :].copy()
        table = np.array(pairs, np.int64).reshape(-1, 3)
        levels = [Level(position[table[g, 0]], position[table[g, 1]], table[g, 2] == 1) for g in groups]
        return levels, position[[placed[root][1] for root in self.roots]]

    def evaluate(self, leaves: Array) -> Array:
        """Roots by points, from leaves by points: margins from margins, or truth from truth."""
        levels, roots = self.schedule
        values = leaves
        for level in levels:
            left, right = values[level.left], values[level.right]
            gates = np.where(level.is_max[:, None], np.maximum(left, right), np.minimum(left, right))
            values = np.concatenate([values, gates])
        return np.asarray(values[roots])


def number_nodes(formulas: Sequence[Formula]) -> tuple[list[Atom], Gates]:
    """The distinct rows and the gates of simplified formulas. `true` and `false` become the rows 1 and -1."""
    rows: dict[tuple[Affine, bool], int] = {}
    numbers: dict[Formula, int] = {}
    gates: list[And | Or] = []
    for node in nodes(formulas):
        if isinstance(node, Atom):
            numbers[node] = rows.setdefault((node.margin, node.strict), len(rows))
            continue
        assert isinstance(node, And | Or)
        if node.terms:
            gates.append(node)
        else:
            constant = Affine((), ONE if isinstance(node, And) else -ONE)
            numbers[node] = rows.setdefault((constant, False), len(rows))
    numbers |= {gate: len(rows) + place for place, gate in enumerate(gates)}
    return [Atom(*row) for row in rows], Gates(
        leaves=len(rows),
        is_or=tuple(isinstance(gate, Or) for gate in gates),
        children=tuple(tuple(numbers[term] for term in gate.terms) for gate in gates),
        roots=tuple(numbers[formula] for formula in formulas),
    )


@dataclass(frozen=True)
class Circuit:
    """Row r is `offsets[r]` plus its entries times `[x, y]`, the model's flat inputs and outputs joined.

    Rows keep the declared units: normalisation is folded into their entries.
    """

    input_size: int
    output_size: int
    entry_rows: Ints  # Ascending.
    entry_columns: Ints
    entries: Rationals
    offsets: Rationals
    strict: Bools
    gates: Gates

    @staticmethod
    def of(formulas: Sequence[Formula], signature: Signature) -> Circuit:
        atoms, gates = number_nodes(formulas)
        rows = [signature.for_model(atom.margin) for atom in atoms]
        variables = np.array([variable for row in rows for variable, _ in row.terms], np.int64)
        inputs = signature.input_size
        return Circuit(
            input_size=inputs,
            output_size=signature.output_size,
            entry_rows=np.repeat(np.arange(len(rows)), [len(row.terms) for row in rows]),
            entry_columns=np.where(variables < FIRST_OUTPUT, variables, variables - FIRST_OUTPUT + inputs),
            entries=Rationals.of(checked(coefficient) for row in rows for _, coefficient in row.terms),
            offsets=Rationals.of(checked(row.constant) for row in rows),
            strict=np.array([atom.strict for atom in atoms], np.bool_),
            gates=gates,
        )

    @property
    def reads_inputs(self) -> bool:
        return bool((self.entry_columns < self.input_size).any())

    def matrices(self) -> tuple[Floats | None, Floats]:
        """`C_x`, or None if no row reads an input, and `C_y`."""
        skipped = 0 if self.reads_inputs else self.input_size
        shape = len(self.offsets), self.input_size + self.output_size - skipped
        if shape[0] * shape[1] > MAX_MATRIX_ENTRIES:
            raise PropcError(f"a {shape[0]} by {shape[1]} matrix is past the limit of {MAX_MATRIX_ENTRIES:,} entries")
        matrix = np.zeros(shape)
        matrix[self.entry_rows, self.entry_columns - skipped] = self.entries.nearest
        return (None, matrix) if skipped else (matrix[:, : self.input_size], matrix[:, self.input_size :])
