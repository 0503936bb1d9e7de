"""Compares a back end's margins with the IR's own, on random points, corners and ties."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledSpec
from propc.speclang.errors import PropcError
from propc.speclang.evaluation import margins
from propc.speclang.formula import FALSE, TRUE
from propc.speclang.numbers import Array, Floats, Ints
from propc.speclang.spec import Tensor

_MOST_POINTS, _FEWEST_POINTS, _MOST_VALUES = 64, 4, 1 << 19
_FLOAT32 = np.finfo(np.float32)


def check_margins(
    spec: CompiledSpec, circuit: Circuit, name: str, evaluate: Callable[[Array, Array, Ints], Array]
) -> None:
    """Raise unless `evaluate(x, y, member)`, on the model's values, is the spec's margin up to float32 rounding."""
    points = _probes(circuit)
    x, y = np.hsplit(points, [points.shape[1] - circuit.output_size])
    member = np.random.default_rng(0).integers(len(circuit.members.roots) if circuit.members else 1, size=len(y))
    with np.errstate(all="ignore"):
        expected, found = spec_margins(spec, x, y, member), evaluate(x, y, member)
        if np.shape(found) != expected.shape:
            raise PropcError(f"{name} does not give one margin for each of {expected.shape[1]} requirements")
        # What the IR's float64 loses when it takes a mean off again.
        tensors = {id(t): t for prop in spec.properties for t in (*prop.signature.inputs, *prop.signature.outputs)}
        cancelled = 1e-8 * max(float(max(map(abs, t.mean)) / min(t.std)) for t in tensors.values())
        wrong = ~(np.abs(found - expected) <= _tolerance(circuit, np.abs(points) + cancelled, member))
    if wrong.any():
        point, requirement = np.argwhere(wrong)[0]
        values = f"{found[point, requirement]:.7g} in place of {expected[point, requirement]:.7g}"
        raise PropcError(f"{name} disagrees with its spec: margin {requirement} is {values}")


def spec_margins(spec: CompiledSpec, x: Floats, y: Floats, member: Ints) -> Floats:
    """Points by requirements, from the IR alone, for the model's values. `x` may be empty if nothing reads it."""
    columns = []
    for prop in spec.properties:
        inputs = _declared(x, prop.signature.inputs) if x.size else x
        outputs, family = _declared(y, prop.signature.outputs), prop.family
        result = np.empty((len(y), prop.width))
        cases = family.variant_of[member] if family else np.zeros(len(y), np.int64)
        for case in np.unique(cases).tolist():
            goals, own = prop.cases[case].goals, cases == case
            data = [column[member[own]].astype(float) for column in family.table.nearest_columns] if family else []
            values = margins(goals, inputs[own], outputs[own], data)
            values = np.where([goal in (TRUE, FALSE) for goal in goals], np.sign(values), values)
            result[own] = values[:, np.minimum(np.arange(prop.width), len(goals) - 1)]
        columns.append(result)
    return np.concatenate(columns, axis=1)


def _declared(values: Floats, tensors: Sequence[Tensor]) -> Floats:
    if not any(tensor.is_normalized for tensor in tensors):
        return values
    mean = np.concatenate([np.resize(np.array(tensor.mean, float), tensor.size) for tensor in tensors])
    std = np.concatenate([np.resize(np.array(tensor.std, float), tensor.size) for tensor in tensors])
    return np.asarray(values[:, : len(std)] * std + mean)


def _probes(circuit: Circuit) -> Floats:
    random = np.random.default_rng(0)
    columns, width = circuit.columns()
    size = max(width, len(columns), circuit.gates.leaves)
    shape = int(np.clip(_MOST_VALUES // size, _FEWEST_POINTS, _MOST_POINTS)), width
    scales = 10.0 ** random.integers(-2, 4, (shape[0], 1))
    scattered = random.normal(size=shape) * scales
    corners = random.choice([-1.0, 1.0], shape) * scales
    equal_values = random.integers(-1, 2, shape).astype(np.float64)
    on_a_row = random.normal(size=shape)
    for point, entry in zip(on_a_row, random.permutation(len(columns)), strict=False):
        row = circuit.entry_rows == circuit.entry_rows[entry]
        with np.errstate(all="ignore"):
            value = circuit.entries.nearest[row] @ point[columns[row]]
            step = (value + circuit.offsets.nearest[circuit.entry_rows[entry]]) / circuit.entries.nearest[entry]
        point[columns[entry]] -= step if abs(step) < 1e12 else 0
    return np.concatenate([scattered, corners, equal_values, on_a_row]).astype(np.float32).astype(np.float64)


def _tolerance(circuit: Circuit, sizes: Floats, member: Ints) -> Floats:
    """A margin's rounding error is bounded through the largest row below it."""
    rows = np.tile(np.abs(circuit.offsets.nearest)[:, None], len(sizes))
    entries = np.abs(circuit.entries.nearest) + _FLOAT32.tiny
    np.add.at(rows, circuit.entry_rows, entries[:, None] * sizes.T[circuit.columns()[0]])
    if circuit.members:
        rows[circuit.members.rows] += np.abs(circuit.members.offsets()[member].T)
    gates = replace(circuit.gates, is_or=(True,) * len(circuit.gates.is_or))
    roundings = np.bincount(circuit.entry_rows, minlength=1).max() + 3 * len(gates.schedule[0]) + 4
    largest = gates.evaluate(rows).T
    if circuit.members:
        largest = np.take_along_axis(largest, circuit.members.roots[member], axis=1)
    return np.asarray(largest * roundings * float(_FLOAT32.eps) + float(_FLOAT32.tiny))
