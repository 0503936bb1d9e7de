"""A compiled spec as numbers: a matrix of rows over the model's own values, and an and/or DAG above them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.gates import Gates, Numbering
from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError
from propc.speclang.family import Table
from propc.speclang.formula import Atom
from propc.speclang.limits import MAX_MATRIX_ENTRIES
from propc.speclang.numbers import Array, Bools, Floats, Ints, Rationals, float32_below

_Row = tuple[Affine, bool, Table | None]


def check_entries(rows: int, columns: int, what: str) -> None:
    if rows * columns > MAX_MATRIX_ENTRIES:
        raise PropcError(f"{what} would have {rows:,} by {columns:,} entries, past the limit of {MAX_MATRIX_ENTRIES:,}")


@dataclass(frozen=True, slots=True, eq=False)
class MemberTables:
    """How a family's members differ: in the offsets of some rows, and in which nodes are their margins."""

    rows: Ints
    forms: tuple[tuple[Table, Affine], ...]  # The offset of each of `rows`.
    roots: Ints  # Members by margins: places in `Gates.roots`.

    def offsets(self) -> Floats:
        """Members by `rows`."""
        check_entries(len(self.roots), len(self.rows), "the members' offsets")
        return np.array([table.estimate(form)[0] for table, form in self.forms]).reshape(-1, len(self.roots)).T

    def offsets_rounded_down(self) -> Array:
        """Members by `rows`: the largest float32 at or below each exact offset."""
        check_entries(len(self.roots), len(self.rows), "the members' offsets")
        result = np.empty((len(self.rows), len(self.roots)), np.float32)
        for offsets, (table, form) in zip(result, self.forms, strict=True):
            value, error = table.estimate(form)
            offsets[:] = float32_below(value - error)
            unsure = np.flatnonzero(offsets != float32_below(value + error))
            groups = table.groups({variable for variable, _ in form.terms}, unsure)
            exact = Rationals.of(table.fill(form, group[0]).constant for group in groups)
            for group, offset in zip(groups, exact.round(np.float32, up=False), strict=True):
                offsets[group] = offset
        return np.ascontiguousarray(result.T)


@dataclass(frozen=True, slots=True, eq=False)
class Circuit:
    """Row r is `offsets[r]` plus its entries times `[x, y]`, the model's flat inputs and outputs joined.

    Rows keep the declared units: normalisation is folded into their entries. The margins are the
    roots of `gates`, or those that `members` picks.
    """

    input_size: int
    output_size: int
    entry_rows: Ints  # Ascending.
    entry_columns: Ints
    entries: Rationals
    offsets: Rationals
    strict: Bools
    gates: Gates
    members: MemberTables | None

    @staticmethod
    def of(spec: CompiledSpec) -> Circuit:
        numbering, inputs = Numbering[_Row](), spec.input_size
        places = [[numbering.add(case.goals, partial(_row, prop)) for case in prop.cases] for prop in spec.properties]
        rows = [form.split_data() if table else (form, form) for form, _, table in numbering.leaves]
        variables = np.array([variable for row, _ in rows for variable, _ in row.terms], np.int64)
        moving = {place: (row[2], rows[place][1]) for place, row in enumerate(numbering.leaves) if row[2]}
        members = None
        if any(prop.family for prop in spec.properties):
            members = MemberTables(np.array(list(moving), np.int64), tuple(moving.values()), _roots(spec, places))
        return Circuit(
            input_size=inputs,
            output_size=spec.output_size,
            entry_rows=np.repeat(np.arange(len(rows)), [len(row.terms) for row, _ in rows]),
            entry_columns=np.where(variables < FIRST_OUTPUT, variables, variables - FIRST_OUTPUT + inputs),
            entries=Rationals.of(coefficient for row, _ in rows for _, coefficient in row.terms),
            offsets=Rationals.of(row.constant * (place not in moving) for place, (_, row) in enumerate(rows)),
            strict=np.array([strict for _, strict, _ in numbering.leaves], np.bool_),
            gates=numbering.gates(),
            members=members,
        )

    @property
    def reads_inputs(self) -> bool:
        return bool((self.entry_columns < self.input_size).any())

    def columns(self) -> tuple[Ints, int]:
        """Each entry's column, and the width, once the inputs are left out if no row reads any."""
        skipped = 0 if self.reads_inputs else self.input_size
        return self.entry_columns - skipped, self.input_size + self.output_size - skipped

    def matrices(self) -> tuple[Floats | None, Floats]:
        """`C_x`, or None if no row reads an input, and `C_y`."""
        columns, width = self.columns()
        check_entries(len(self.offsets), width, "the spec's matrix")
        matrix = np.zeros((len(self.offsets), width))
        matrix[self.entry_rows, columns] = self.entries.nearest
        on_inputs, on_outputs = np.hsplit(matrix, [width - self.output_size])
        return on_inputs if self.reads_inputs else None, on_outputs


def _row(prop: CompiledProperty, atom: Atom) -> _Row:
    table = prop.family.table if prop.family and atom.margin.reads_data else None
    return prop.signature.for_model(atom.margin), atom.strict, table


def _roots(spec: CompiledSpec, places: list[list[range]]) -> Ints:
    sizes = {prop.member_count for prop in spec.properties if prop.family}
    if len(sizes) > 1:
        raise PropcError("families of different sizes cannot share one head", hint="choose one with `--property`")
    count = sizes.pop()
    check_entries(count, sum(prop.width for prop in spec.properties), "the members' margins")
    parts = []
    for prop, by_case in zip(spec.properties, places, strict=True):
        padded = np.array([np.minimum(np.arange(prop.width) + roots[0], roots[-1]) for roots in by_case])
        parts.append(padded[prop.family.variant_of if prop.family else np.zeros(count, np.int64)])
    return np.concatenate(parts, axis=1)
