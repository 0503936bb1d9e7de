"""One plain property on its models, in the numbers that they see."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from propc.compiler import net
from propc.compiler.circuit import Circuit
from propc.compiler.clauses import Clauses, to_clauses
from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.layers import Layers
from propc.compiler.system import Models
from propc.speclang.numbers import Array, Floats, Ints

WIDE = 32  # With more free inputs than this, sampling finds little and descent needs many steps.
_DENSE_ENTRIES = 1 << 14  # Up to here, a dense product is quicker than a sparse one.


class Problem:
    """A goal is a requirement, together with the region's condition."""

    def __init__(self, spec: CompiledSpec, prop: CompiledProperty, models: Models) -> None:
        (self.case,), self.signature, self.replay = prop.cases, prop.signature, spec.replay
        self.is_real = spec.arithmetic == "real"
        shared, inputs = self.case.region.shared, np.arange(prop.signature.input_size)
        self.system = models.system(prop.signature, shared)
        self.shared = self.system.shared
        self.boxes = [box.for_model(prop.signature) for box in self.case.region.boxes]
        # Nothing reads an input that is shared from another, so it is pinned and never split.
        self.lower = np.array([box.lower.round(np.float64, up=False) for box in self.boxes]) * (self.shared == inputs)
        self.upper = np.array([box.upper.round(np.float64, up=True) for box in self.boxes]) * (self.shared == inputs)
        self.circuit = Circuit.of(CompiledSpec((prop,), spec.arithmetic, spec.models))
        self.rows = Rows(self.circuit)

    @cached_property
    def no_rule(self) -> net.NoRule | None:
        """Why the models have no `Net`, if they have none."""
        try:
            _ = self.system.net
        except net.NoRule as refusal:
            return refusal
        return None

    @cached_property
    def layers(self) -> Layers:
        """From the inputs to the rows. Only a dense ReLU net has them."""
        return self.system.layers.followed_by(*self.circuit.matrices(), self.circuit.offsets.nearest)

    @cached_property
    def clauses(self) -> Clauses:
        return to_clauses(self.circuit.gates)

    @cached_property
    def _clause_rows(self) -> list[tuple[Ints, Ints]]:
        flat = np.array([row for clause in self.clauses.rows for row in clause], np.int64)
        return [(own, flat[places]) for own, places in _by_length(np.array(list(map(len, self.clauses.rows))))]

    @cached_property
    def is_wide(self) -> bool:
        return bool((self.upper - self.lower > 1e-12).sum(axis=1).max() > WIDE)

    def nearest_boxes(self, points: Array) -> Ints:
        """For a point in each row, the box that it lies deepest in, or least outside."""
        outside = np.maximum(self.lower - points[:, None], points[:, None] - self.upper).max(axis=2)
        return np.asarray(outside.argmin(axis=1))

    def margins(self, points: Floats) -> Floats:
        """Goals by points, for a point in each row."""
        if "layers" in vars(self):  # They are quicker, but not worth folding for this.
            return self.from_rows(self.layers.forward(points.T)[0])
        outputs = self.run(points.T) if self.no_rule else self.system.evaluator.forward(points.T)[0]
        return self.from_rows(self.rows.at(points.T, outputs))

    def run(self, points: Array) -> Floats:
        """The outputs of the user's own models, with a column for each column of `points`."""
        return np.array([self.system.run(point) for point in points.T]).T

    def from_rows(self, rows: Array) -> Array:
        return self.from_clauses(self.clause_margins(rows))

    def clause_margins(self, rows: Array) -> Array:
        margins = np.empty((len(self.clauses.rows), rows.shape[1]), rows.dtype)
        for clauses, members in self._clause_rows:
            margins[clauses] = rows[members].max(axis=1)
        return np.where(np.isnan(margins), np.inf, margins)

    def from_clauses(self, margins: Array) -> Array:
        return self.clauses.gates.evaluate(margins)


class Rows:
    """A circuit's rows as functions of the inputs and outputs, with a column for each point."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit, self._offsets = circuit, circuit.offsets.nearest[:, None]
        read, columns = np.unique(circuit.entry_columns, return_inverse=True)
        self._inputs, self._outputs = read[read < circuit.input_size], read[read >= circuit.input_size]
        self._outputs = self._outputs - circuit.input_size
        self._matrix = _Matrix((len(self._offsets), len(read)), circuit.entry_rows, columns, circuit.entries.nearest)

    def at(self, inputs: Array, outputs: Array) -> Floats:
        return self._matrix.times(self._read(inputs, outputs)) + self._offsets

    def sizes(self, inputs: Array, outputs: Array) -> Floats:
        """The sum of the absolute values of each row's terms."""
        return self._matrix.absolute.times(np.abs(self._read(inputs, outputs)))

    def gradients(self, on_rows: Array) -> tuple[Array, Array]:
        """Those of `sum(on_rows * rows)`, by the inputs and by the outputs."""
        found, count = self._matrix.transposed.times(on_rows), on_rows.shape[1]
        on_inputs = np.zeros((self._circuit.input_size, count), on_rows.dtype)
        on_outputs = np.zeros((self._circuit.output_size, count), on_rows.dtype)
        on_inputs[self._inputs], on_outputs[self._outputs] = found[: len(self._inputs)], found[len(self._inputs) :]
        return on_inputs, on_outputs

    def _read(self, inputs: Array, outputs: Array) -> Floats:
        return np.concatenate([inputs[self._inputs], outputs[self._outputs]], dtype=np.float64)


class _Matrix:
    """Sparse, without the time that importing SciPy takes."""

    def __init__(self, shape: tuple[int, int], rows: Ints, columns: Ints, entries: Floats) -> None:
        self._shape, self._rows, self._columns, self._entries = shape, rows, columns, entries

    @cached_property
    def transposed(self) -> _Matrix:
        return _Matrix(self._shape[::-1], self._columns, self._rows, self._entries)

    @cached_property
    def absolute(self) -> _Matrix:
        return _Matrix(self._shape, self._rows, self._columns, np.abs(self._entries))

    @cached_property
    def _dense(self) -> Floats:
        matrix = np.zeros(self._shape)
        matrix[self._rows, self._columns] = self._entries
        return matrix

    @cached_property
    def _blocks(self) -> list[tuple[Ints, Ints, Floats]]:
        order, lengths = np.argsort(self._rows, kind="stable"), np.bincount(self._rows, minlength=self._shape[0])
        return [(own, self._columns[order[at]], self._entries[order[at]]) for own, at in _by_length(lengths)]

    def times(self, values: Array) -> Floats:
        if self._shape[0] * self._shape[1] <= _DENSE_ENTRIES:
            return np.asarray(self._dense @ values)
        result = np.empty((self._shape[0], values.shape[1]))
        for rows, columns, entries in self._blocks:
            result[rows] = np.einsum("re,rep->rp", entries, values[columns])
        return result


def _by_length(lengths: Ints) -> Sequence[tuple[Ints, Ints]]:
    """For consecutive runs with `lengths`: those of each length, and a row with the places that each one covers."""
    starts, order = np.cumsum(lengths) - lengths, np.argsort(lengths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1)
    return [(runs, starts[runs, None] + np.arange(lengths[runs[0]])) for runs in groups]
