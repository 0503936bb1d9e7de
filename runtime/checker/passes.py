"""Back-substitution: a lower bound on a combination of variables, from the lines of every step before them.

Arrays are by element, objective and domain. A pass leaves out every element that cannot matter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from propc.runtime.checker.convolution import Convolution
from propc.runtime.checker.lines import ABOVE, CEILING, FLOOR, LEAST, LOWER, MOST, NOISE, UPPER
from propc.runtime.checker.network import Linear, Matrix, Network, times
from propc.speclang.numbers import Array, Bools, Ints

_DENSE_SHARE = 0.12  # From here on, a dense product is quicker than a sparse one.


class Link(NamedTuple):
    """A stage reads `matrix` times the elements `places` of its source's stage, which has `size` of them."""

    source: int
    matrix: Matrix
    transposed: Matrix
    places: Ints | None
    size: int

    def spread(self, part: Array, zeros: Callable[..., Any] = np.zeros) -> Array:
        """Weights on the elements that it reads, as weights on the source's whole stage."""
        if self.places is None:
            return part
        whole: Array = zeros((self.size, *part.shape[1:]), dtype=part.dtype)
        whole[self.places] = part
        return whole

    def read(self, values: Array) -> Array:
        return times(self.matrix, values if self.places is None else values[self.places])


class Stage(NamedTuple):
    step: int
    links: list[Link]
    bias: Array | None
    slots: list[slice]  # For a nonlinear step, where each operand lies in `Pass.variables`.
    size: int


class Result(NamedTuple):
    bounds: Array
    noise: Array  # What the bounds give away for rounding.
    weights: dict[int, Array]  # On the results of each nonlinear step.


def _dot(weights: Array, values: Array) -> Any:
    if weights.shape[2] == 1:
        return (values[:, 0, 0] @ weights[:, :, 0])[:, None]
    return np.einsum("nkd,nd->kd", weights, values[:, 0])


@dataclass(frozen=True)
class Pass:
    stages: list[Stage]  # Last step first.
    variables: Ints
    table: Array  # Of `variables`, with an axis of one objective.
    dot: Callable[[Any, Any], Any] = _dot
    zeros: Callable[..., Any] = np.zeros

    @staticmethod
    def of(network: Network, table: Array, alive: Bools, top: int, elements: Ints, kept: Bools | None = None) -> Pass:
        """From `elements` of the step `top`, ascending. `alive` variables have a line that is not zero, and `kept`
        ones may get multipliers.
        """
        chosen, parts = needed_elements(network, alive, top, elements, kept)
        stages, variables, end = [], list[Ints](), 0
        for place, rows in chosen.items():
            step, slots = network.steps[place], []
            pairs = zip(step.sources, parts[place], strict=True)
            links = [_link(source, part, rows, chosen[source]) for source, part in pairs if source in chosen]
            for operand in () if isinstance(step, Linear) else step.operands:
                variables.append(operand.start + rows)
                slots.append(slice(end, end := end + len(rows)))
            bias = step.bias[rows][None] if isinstance(step, Linear) and step.bias is not None else None
            stages.append(Stage(place, links, bias, slots, len(rows)))
        joined = np.concatenate([np.zeros(0, np.int64), *variables])
        return Pass(stages, joined, table[:, joined, None])

    def run(self, objective: Array, slopes: Array, multipliers: Array | None = None) -> Result:
        """Bound `objective` times the top stage. It is sound for any `slopes`, and for any `multipliers` that are
        zero on the inputs.
        """
        table, dot, weights = self.table, self.dot, {}
        pending, slopes = {self.stages[0].step: objective}, slopes.clip(table[LEAST], table[MOST])
        bounds = noise = self.zeros(objective.shape[1:], dtype=objective.dtype)
        if multipliers is not None:  # m z is at least m times an end, and -m z goes back with the objective.
            bounds = dot(multipliers.clip(min=0), table[LOWER]) + dot(multipliers.clip(max=0), table[UPPER])
            noise = dot(abs(multipliers), table[NOISE])
        for stage in self.stages:
            if (weight := pending.pop(stage.step, None)) is None:
                weight = self.zeros((stage.size, *objective.shape[1:]), dtype=objective.dtype)
            passed = [weight] * len(stage.links)
            if stage.bias is not None:
                bounds = bounds + times(stage.bias, weight)[0]
            if stage.slots:
                weights[stage.step], positive, first = weight, weight.clip(min=0), stage.slots[0]
                negative = weight - positive
                bounds = bounds + dot(positive, table[FLOOR, first]) + dot(negative, table[CEILING, first])
                for k, slot in enumerate(stage.slots[: len(passed)]):
                    passed[k] = positive * slopes[slot]
                    passed[k] += negative * table[ABOVE, slot]
                    if multipliers is not None:
                        passed[k] -= multipliers[slot]
                    noise = noise + dot(abs(passed[k]), table[NOISE, slot])
            for link, own in zip(stage.links, passed, strict=True):
                part = link.spread(times(link.transposed, own), self.zeros)
                pending[link.source] = pending[link.source] + part if link.source in pending else part
        return Result(bounds - noise, noise, weights)

    def weights(self, result: Result) -> Array:
        """By variable: the weight on the result of its step."""
        weights: Array = self.zeros((len(self.variables), *result.bounds.shape), dtype=result.bounds.dtype)
        for stage in self.stages:
            for slot in stage.slots:
                weights[slot] = result.weights[stage.step]
        return weights

    def worst_point(self, result: Result, slopes: Array) -> tuple[Array, Array]:
        """The variables and the top stage where each bound is attained. It only guides the choice of hints."""
        table, shape, kind = self.table, result.bounds.shape, result.bounds.dtype
        point, values = self.zeros((len(self.variables), *shape), dtype=kind), dict[int, Array]()
        for stage in reversed(self.stages):
            reads = [link.read(values[link.source]) for link in stage.links]
            if not stage.slots:
                reads += [] if stage.bias is None else [stage.bias[0][:, None, None]]
                values[stage.step] = sum(reads[1:], reads[0]) if reads else self.zeros((stage.size, 1, 1), dtype=kind)
                continue
            high, low = table[CEILING, stage.slots[0]], table[FLOOR, stage.slots[0]]
            for slot, read in zip(stage.slots, reads, strict=False):
                point[slot], high, low = read, high + table[ABOVE, slot] * read, low + slopes[slot] * read
            values[stage.step] = high + (result.weights[stage.step] > 0) * (low - high)
            if not reads:
                point[stage.slots[0]] = values[stage.step]
        return point, values[self.stages[0].step]


def needed_elements(
    network: Network, alive: Bools, top: int, elements: Ints, kept: Bools | None
) -> tuple[dict[int, Ints], dict[int, list[Matrix]]]:
    """By step, last first: the elements that matter, and those rows of its matrices."""
    needed = {top: np.zeros(network.steps[top].size, np.bool_)}
    needed[top][elements] = True
    chosen: dict[int, Ints] = {}
    parts: dict[int, list[Matrix]] = {}
    for place in range(top, -1, -1):
        step, mask = network.steps[place], needed.get(place)
        if kept is not None and not isinstance(step, Linear):
            mask = np.any([kept[operand] for operand in step.operands], axis=0) | (mask is not None and mask)
        if mask is None or not (place == top or mask.any()):
            continue
        rows, parts[place] = chosen.setdefault(place, np.flatnonzero(mask)), []
        matrices = step.matrices if isinstance(step, Linear) else (None,) * len(step.sources)
        for source, matrix in zip(step.sources, matrices, strict=True):
            parts[place].append(part := matrix if matrix is None or len(rows) == step.size else matrix[rows])
            reads = mask if part is None or part.ndim == 1 else _columns(part, network, source, alive)
            needed[source] = reads | needed.get(source, False)
    return chosen, parts


def _columns(matrix: Matrix, network: Network, source: int, alive: Bools) -> Bools:
    if isinstance(matrix, np.ndarray):
        reads: Bools = (matrix != 0).any(axis=0)
    elif isinstance(matrix, Convolution):
        reads = matrix.columns_read()
    else:
        reads = np.zeros(matrix.shape[1], np.bool_)
        reads[matrix.indices] = True
    step = network.steps[source]
    return reads & alive[step.operands[0]] if not isinstance(step, Linear) and step.kind == "relu" else reads


def _link(source: int, matrix: Matrix, rows: Ints, columns: Ints) -> Link:
    if matrix is None or matrix.ndim == 1:
        places = None if len(rows) == len(columns) else np.searchsorted(columns, rows)
        return Link(source, matrix, matrix, places, len(columns))
    matrix = matrix if len(columns) == matrix.shape[1] else matrix[:, columns]
    if getattr(matrix, "nnz", 0) > _DENSE_SHARE * len(rows) * len(columns):
        matrix = matrix.toarray()
    return Link(source, matrix, matrix.T, None, len(columns))
