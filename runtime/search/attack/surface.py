"""The margins and gradients that a descent follows. Every point is a column."""

from dataclasses import replace
from functools import partial

import numpy as np

from propc.compiler import net
from propc.compiler.circuit import Circuit
from propc.compiler.evaluation import Evaluator, function_slope
from propc.runtime.replay.problem import Problem
from propc.runtime.replay.witness import Witnesses
from propc.speclang.numbers import Array, Bools, Ints

_PRODUCT_SECONDS, _VALUE_SECONDS, _NODE_SECONDS = 4e-11, 2e-9, 1e-5
_WEIGHT_SECONDS = 4e-10  # Reading a weight, once for a whole batch.
_MOST_VALUES = 1 << 24  # In one batch.
HUGE = 1e30


class Surface:
    """The margins as the attack sees them: quickly, in the model's own type, and with slopes where it is flat."""

    def __init__(self, problem: Problem, witnesses: Witnesses) -> None:
        self.problem, self.witnesses, self.dtype = problem, witnesses, problem.system.dtype
        network = _without_last_softmax(problem.system.net, problem.circuit)
        self._evaluator = Evaluator(network, self.dtype)
        products, self._values = 0, len(problem.circuit.entry_rows) + sum(map(len, problem.clauses.rows))
        for node in network.nodes:
            self._values += node.size
            if isinstance(node, net.Dense):
                products += node.size * network.weights[node.weight].shape[int(node.transposed)]
            elif isinstance(node, net.Conv):
                reads = node.size * network.weights[node.weight][0].size
                products, self._values = (
                    products + reads,
                    self._values + reads * node.groups // node.output_shape[0] // 2,
                )
        self._point_seconds = products * _PRODUCT_SECONDS + self._values * _VALUE_SECONDS
        weights = sum(weight.size for weight in network.weights.values())
        self._batch_seconds = len(network.nodes) * _NODE_SECONDS + weights * _WEIGHT_SECONDS

    def seconds(self, count: int) -> float:
        """An estimate for one pass. Unlike the clock, it makes the same attack every time."""
        return self._batch_seconds + count * self._point_seconds

    def affordable(self, seconds: float, passes: float) -> int:
        """How many points can make `passes` in that time. A batch is never so small that it mostly reads weights."""
        left = max(seconds / passes - self._batch_seconds, self._batch_seconds)
        return max(1, min(int(left / self._point_seconds), _MOST_VALUES // self._values))

    def forward(self, points: Array) -> tuple[Array, list[Array]]:
        outputs, values = self._evaluator.forward(points)
        return self.problem.rows.at(points, outputs), values

    def probe(self, points: Array, boxes: Ints, goals: Bools) -> tuple[Array, Array]:
        """Offer `points` as witnesses. Returns the margins of the clauses and the goals."""
        rows = self.forward(points)[0]
        margins = self.problem.from_clauses(clauses := self.problem.clause_margins(rows))
        self.witnesses.offer(points.T, boxes, margins, goals)
        return clauses, margins

    def gradient(self, values: list[Array], on_rows: Array, softness: Array) -> Array:
        on_inputs, on_outputs = self.problem.rows.gradients(on_rows)
        return np.asarray(on_inputs + self._evaluator.gradient(values, on_outputs, partial(_soft_slope, softness)))


def _soft_slope(softness: Array, node: net.Function, argument: Array, result: Array) -> Array:
    """`softness`, from 0 to 1 for each point, says how far to smooth what has no useful slope."""
    if node.name == "sign":
        width = np.abs(argument).mean(axis=0) * 10 ** (1.2 * softness - 1.8) + 1 / HUGE
        return np.asarray(1 / (1 + (argument / width) ** 2) / width)
    # Half of the points keep the true slope, which is right where a floor only reduces an angle.
    slope, is_soft = function_slope(node, argument, result), softness > 0.5
    if node.name == "floor":
        return np.asarray(slope + is_soft)
    if node.name in ("sigmoid", "tanh"):
        return np.asarray(np.maximum(slope, 1 / (1 + np.abs(argument)) * 1e-6))
    if node.name == "reciprocal":  # The slope of its logarithm, where a softmax has saturated.
        return np.where(argument > 1e6, -1 / np.minimum(argument, HUGE) * np.where(is_soft, 1, result), slope)
    return slope


def _without_last_softmax(network: net.Net, circuit: Circuit) -> net.Net:
    """Where the rows only compare the results of a softmax, its arguments keep their order and never saturate."""
    match network.nodes[-3:]:
        case [
            net.Function(name="exp") as powers,
            net.Dense(size=size) as total,
            net.Function(name="reciprocal") as last,
        ]:
            is_chain = (total.source, last.source) == (len(network.nodes) - 3, len(network.nodes) - 2)
            entries, columns = circuit.entries.nearest, circuit.entry_columns - circuit.input_size
            if (
                not is_chain
                or powers.size % size
                or not np.array_equal(circuit.entry_rows, np.arange(2 * len(circuit.offsets)) // 2)
            ):
                return network
            width = powers.size // size + 1
            is_order = (entries[::2] == -entries[1::2]) & (columns[::2] // width == columns[1::2] // width)
            if is_order.all() and (columns >= 0).all() and not circuit.offsets.nearest.any():
                # The exponentials are of each argument's differences from the others.
                nodes = (*network.nodes[:-3], net.Dense(size, powers.source, "mean", False))
                return replace(
                    network, nodes=nodes, weights={**network.weights, "mean": np.full((width - 1, 1), -1 / width)}
                )
    return network
