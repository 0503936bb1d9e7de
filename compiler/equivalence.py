"""Compares a back end's margins with the IR's own, on random points, corners and ties."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledSpec
from propc.speclang.errors import PropcError
from propc.speclang.evaluation import margins
from propc.speclang.numbers import Array, Floats
from propc.speclang.spec import Tensor

_MOST_POINTS, _FEWEST_POINTS, _MOST_VALUES = 64, 4, 1 << 19
_FLOAT32 = np.finfo(np.float32)


def check_margins(spec: CompiledSpec, name: str, evaluate: Callable[[Array, Array], Array]) -> None:
    """Raise unless `evaluate(x, y)`, on the model's values, is the spec's margin up to float32 rounding."""
    circuit = spec.circuit
    points = _probes(circuit)
    inputs = circuit.input_size if circuit.reads_inputs else 0
    x, y = points[:, :inputs], points[:, inputs:]
    (x_declared, x_mean), (y_declared, y_mean) = (
        _declared(x, spec.signature.inputs if inputs else ()),
        _declared(y, spec.signature.outputs),
    )
    with np.errstate(all="ignore"):
        expected = margins(spec.goals, x_declared, y_declared)
        expected = np.where(np.isinf(expected), np.sign(expected), expected)  # `true` and `false` are 1 and -1.
        found = evaluate(x, y)
        # The second term covers what the IR's float64 loses when it takes a mean off again.
        allowed = _tolerance(circuit, np.abs(points) + 1e-8 * np.concatenate([x_mean, y_mean]))
        if np.shape(found) != expected.shape:
            raise PropcError(f"{name} does not give one margin for each of {expected.shape[1]} requirements")
        wrong = ~(np.abs(found - expected) <= allowed)
    if wrong.any():
        point, requirement = np.argwhere(wrong)[0]
        values = f"{found[point, requirement]:.7g} in place of {expected[point, requirement]:.7g}"
        raise PropcError(f"{name} disagrees with its spec: margin {requirement} is {values}")


def _declared(values: Floats, tensors: Sequence[Tensor]) -> tuple[Floats, Floats]:
    """`values` in declared units, and the size of each mean in the model's."""
    mean, std = (
        np.concatenate([np.empty(0), *(np.resize(np.array(part, float), size) for part, size in parts)])
        for parts in ([(t.mean, t.size) for t in tensors], [(t.std, t.size) for t in tensors])
    )
    return values * std + mean, np.abs(mean / std)


def _columns(circuit: Circuit) -> tuple[Array, int]:
    skipped = 0 if circuit.reads_inputs else circuit.input_size
    return circuit.entry_columns - skipped, circuit.input_size + circuit.output_size - skipped


def _probes(circuit: Circuit) -> Floats:
    random = np.random.default_rng(0)
    columns, width = _columns(circuit)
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


def _tolerance(circuit: Circuit, sizes: Floats) -> Floats:
    """A margin's rounding error is bounded through the largest row below it."""
    rows = np.tile(np.abs(circuit.offsets.nearest)[:, None], len(sizes))
    entries = np.abs(circuit.entries.nearest) + _FLOAT32.tiny
    np.add.at(rows, circuit.entry_rows, entries[:, None] * sizes.T[_columns(circuit)[0]])
    gates = replace(circuit.gates, is_or=(True,) * len(circuit.gates.is_or))
    roundings = np.bincount(circuit.entry_rows, minlength=1).max() + 3 * len(gates.schedule[0]) + 4
    return np.asarray(gates.evaluate(rows).T * roundings * float(_FLOAT32.eps) + float(_FLOAT32.tiny))
