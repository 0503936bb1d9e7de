"""Reads a family's body once for each group of members that share its formula, not once for each member."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from fractions import Fraction

import numpy as np

from propc.speclang.affine import FIRST_DATUM, Affine
from propc.speclang.errors import LimitError, PropcError, Span
from propc.speclang.family import DataNeeded, Table
from propc.speclang.limits import MAX_MATRIX_ENTRIES
from propc.speclang.numbers import Array, Ints
from propc.speclang.tensors import Quantity, tensor


class Members:
    """What differs between members is a data variable, until an expression needs its value."""

    def __init__(self, domain: Quantity, span: Span) -> None:
        self.count = domain.length(span)
        values = domain.numbers(span)
        self._domain = domain
        self.table = Table((values.reshape(self.count, -1 if values.size else 0),))
        self._looked_up: dict[Hashable, tuple[int, Array, Array]] = {}
        self._group: Ints = np.arange(self.count)
        self._fixed: frozenset[int] = frozenset()

    def groups[T](self, read: Callable[[], T]) -> tuple[list[T], Ints]:
        """What `read` gives for each group of members, and each member's group."""
        results: list[T] = []
        group_of = np.zeros(self.count, np.int64)
        pending: list[tuple[Ints, frozenset[int]]] = [(np.arange(self.count), frozenset())]
        while pending:
            self._group, self._fixed = pending.pop()
            try:
                results.append(read())
                group_of[self._group] = len(results) - 1
            except DataNeeded as need:
                fixed = self._fixed | need.variables
                pending += [(part, fixed) for part in reversed(self.table.groups(need.variables, self._group))]
        return results, group_of

    def item(self) -> Quantity:
        """The value of the `for`'s name."""
        return replace(self._blanks(0, self._domain), pair_loops=self._domain.pair_loops)

    def is_ever_negative(self, form: Affine) -> bool:
        """Whether a form that reads only data is surely below zero for some member of the group being read."""
        values, errors = self.table.estimates([form], self._group)
        return bool((values < -errors).any())

    def look_up(self, data: Quantity, index: Affine, span: Span) -> Quantity:
        """`data[index]`, for an index that differs between members."""
        key = data.array.ctypes.data, data.shape, data.array.strides, index
        if key not in self._looked_up:
            if self.count * data.array[:1].size > MAX_MATRIX_ENTRIES:
                raise LimitError(f"the members' data is past the limit of {MAX_MATRIX_ENTRIES:,} numbers", span)
            places = self._values(index)
            valid = np.array([p.denominator == 1 and -len(data.array) <= p < len(data.array) for p in places])
            rows = np.where(valid, tensor(places, (self.count,)), 0).astype(np.int64)
            self._looked_up[key] = len(self.table.columns), valid, data.array  # Holding it keeps its address.
            if len(data.array):
                self.table = Table((*self.table.blocks, data.array[rows].reshape(self.count, -1)))
        first, valid, _ = self._looked_up[key]
        for member in self._group[~valid[self._group]][:1].tolist():
            place = self.table.fill(index, member).constant
            raise PropcError(f"index {place} is outside an axis of size {len(data.array)}", span)
        return self._blanks(first, data)

    def _values(self, form: Affine) -> list[Fraction] | list[int]:
        column = self.table.columns[form.terms[0][0] - FIRST_DATUM]
        if form == Affine.variable(form.terms[0][0]) and column.dtype.kind in "iu":
            return list(column.tolist())
        return [self.table.fill(form, member).constant for member in range(self.count)]

    def _blanks(self, first: int, data: Quantity) -> Quantity:
        """A row of `data`, held from column `first` on."""
        variables = FIRST_DATUM + first + np.arange(data.array[:1].size).reshape(data.shape[1:])
        if self._fixed.isdisjoint(variables.flat):
            return Quantity(
                np.asarray(variables), is_index=data.is_index, holds="variables", label_axes=data.label_axes
            )
        scalars = [
            self.table.fill(blank, self._group[0]) if blank.terms[0][0] in self._fixed else blank
            for blank in map(Affine.variable, variables.ravel().tolist())
        ]
        return Quantity(tensor(scalars, data.shape[1:]), is_index=data.is_index, label_axes=data.label_axes)
