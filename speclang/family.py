"""A family of properties: one formula with blanks, and a row of data for each member to fill them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from propc.speclang.affine import FIRST_DATUM, Affine
from propc.speclang.numbers import Array, Floats, Ints, Rationals, checked, exact_texts


class DataNeeded(Exception):
    """An expression needs the value of these data variables, so the members must be told apart by them."""

    def __init__(self, variables: set[int]) -> None:
        self.variables = variables


@dataclass(frozen=True, eq=False)
class Table:
    """Members by columns, in blocks side by side. A block holds ints, floats or decimal texts, all exact."""

    blocks: tuple[Array, ...]
    nearest_blocks: tuple[Array, ...] = ()  # Their floats, if these are at hand.

    @cached_property
    def columns(self) -> tuple[Array, ...]:
        return _read_only_rows(block.T for block in self.blocks)

    @cached_property
    def nearest_columns(self) -> tuple[Array, ...]:
        blocks = self.nearest_blocks or (
            Rationals.from_text(block.ravel().tolist()).nearest.reshape(block.shape) if block.dtype == object else block
            for block in self.blocks
        )
        return _read_only_rows(np.ascontiguousarray(block.T) for block in blocks)

    def row(self, member: int) -> Rationals:
        return Rationals.from_text([text for block in self.blocks for text in exact_texts(block[member])])

    def datum(self, variable: int, member: int) -> Fraction:
        return Fraction(self.columns[variable - FIRST_DATUM].item(member))

    def fill(self, form: Affine, member: int) -> Affine:
        """`form` with one member's data in place of the data variables."""
        terms, constant = [], form.constant
        for variable, coefficient in form.terms:
            if variable < FIRST_DATUM:
                terms.append((variable, coefficient))
            else:
                constant += coefficient * self.datum(variable, member)
        return Affine(tuple(terms), constant)

    def groups(self, variables: Iterable[int], members: Ints) -> list[Ints]:
        """`members`, grouped by their values of the data `variables`."""
        columns = [self.columns[variable - FIRST_DATUM][members].tolist() for variable in variables]
        groups = defaultdict(list)
        for member, *values in zip(members.tolist(), *columns, strict=True):
            groups[tuple(values)].append(member)
        return list(map(np.array, groups.values()))

    def estimate(self, form: Affine) -> tuple[Floats, Floats]:
        """Each member's value of a form that reads only data, and a bound on its error."""
        values, errors = self.estimates([form], np.arange(len(self.blocks[0])))
        return values[0], errors[0]

    def estimates(self, forms: Sequence[Affine], members: Ints) -> tuple[Floats, Floats]:
        """The same by form, for some members."""
        counts = np.array([len(form.terms) for form in forms], np.int64)
        values = np.repeat([[float(checked(form.constant))] for form in forms], len(members), axis=1)
        sizes = np.abs(values)
        for place in range(counts.max()):
            rows = np.flatnonzero(counts > place)
            terms = [forms[row].terms[place] for row in rows.tolist()]
            columns = np.array(
                [self.nearest_columns[variable - FIRST_DATUM][members] for variable, _ in terms], np.float64
            )
            columns *= np.array([[float(checked(coefficient))] for _, coefficient in terms])
            values[rows] += columns
            sizes[rows] += np.abs(columns)
        return values, sizes * ((counts[:, None] + 4) * 2.0**-52) + 1e-290


def _read_only_rows(blocks: Iterable[Array]) -> tuple[Array, ...]:
    """The checker reads these, and the search can see them. A broadcast view is read-only."""
    return tuple(row for block in blocks for row in np.broadcast_to(block, block.shape))


@dataclass(frozen=True, slots=True, eq=False)
class Family:
    """The first block of `table` is what the `for` runs over."""

    table: Table
    variant_of: Ints

    def __len__(self) -> int:
        return len(self.variant_of)

    def member_name(self, member: int) -> str:
        domain = self.table.blocks[0]
        return str(domain.item(member, 0) if domain.shape[1] == 1 else member)
