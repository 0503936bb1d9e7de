"""Makes a property hold by construction, where that costs next to no decisions.

"Never choose a" can be far harder to prove than to train. But if the network hardly ever chooses a, the last layer can
give it the score of a rival plus a constant, and the proof is then immediate.
"""

from typing import NamedTuple

import numpy as np

from propc.compiler import net
from propc.runtime.repair.behaviour import Behaviour, ranking
from propc.runtime.repair.metric import Weights
from propc.runtime.replay.problem import Problem
from propc.speclang.numbers import Array, Floats

_MOST_CHANGED, _MOST_TRIED = 5e-4, 32


class Tie(NamedTuple):
    """The `output` is whatever makes `row` times the outputs equal to `value`."""

    layer: tuple[str, str, bool]
    row: Floats
    output: int
    value: float

    def imposed(self, weights: Weights) -> Weights:
        name, bias, is_transposed = self.layer
        matrix = weights[name] if is_transposed else weights[name].T
        matrix, shifts = self.solved(matrix, 0), self.solved(weights[bias].ravel(), self.value)
        return {name: matrix if is_transposed else matrix.T.copy(), bias: shifts.reshape(weights[bias].shape)}

    def solved(self, array: Array, value: float) -> Array:
        result = array.copy()
        result[self.output] += (value - self.row @ array) / self.row[self.output]
        return result


def ties_for(problem: Problem, model: net.Net, weights: Weights, behaviour: Behaviour) -> list[Tie]:
    """One for each clause, which makes a row of it constant and positive. None if that would change too much."""
    layer, ties = _last_layer(model), []
    if layer is None or behaviour.decision == "none" or problem.system.models[1:] or not {*layer[:2]} <= weights.keys():
        return []
    outputs, (on_inputs, on_outputs) = behaviour.outputs, problem.circuit.matrices()
    choices = ranking(outputs, behaviour.decision)[0]

    def cost(tie: Tie) -> tuple[float, float]:
        trial = tie.solved(outputs, tie.value)
        return (ranking(trial, behaviour.decision)[0] != choices).mean(), np.abs(trial - outputs).mean()

    for clause in problem.clauses.rows:
        options = []
        for number in (number for number in clause if on_inputs is None or not on_inputs[number].any()):
            row, offset = on_outputs[number], problem.circuit.offsets.nearest[number]
            value = max(float(np.median(row @ outputs)), behaviour.unit * float(np.abs(row).sum()) - offset)
            options += [Tie(layer, row, output, value) for output in np.flatnonzero(row).tolist()]
        if not options or cost(best := min(options[:_MOST_TRIED], key=cost))[0] > _MOST_CHANGED:
            return []
        ties.append(best)
        outputs = best.solved(outputs, best.value)
    return ties


def _last_layer(model: net.Net) -> tuple[str, str, bool] | None:
    """The names of its weight and its bias, and whether the weight is outputs by inputs."""
    last = model.nodes[-1]
    terms = [model.nodes[source] for source in last.sources] if isinstance(last, net.Sum) else [last]
    layers = [term for term in terms if isinstance(term, net.Dense)]
    biases = [term.weight for term in terms if isinstance(term, net.Constant)] + [d.bias for d in layers if d.bias]
    if len(layers) != 1 or len(biases) != 1 or len(terms) != 2 - bool(layers[0].bias):
        return None
    is_single = model.weights[layers[0].weight].shape[0 if layers[0].transposed else 1] == last.size
    return (layers[0].weight, biases[0], layers[0].transposed) if is_single else None
