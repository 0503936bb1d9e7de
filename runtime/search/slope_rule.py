"""Proves a requirement on the difference between two runs of one model by bounding the model's slope.

For inputs a and b, `c @ (f(b) - f(a))` is the mean of `c @ J(x) @ (b - a)` over the segment between them.
So a lower bound on that product, over all x and all allowed differences, bounds the requirement. This
searches one run's inputs, and does not mind that the two runs may be arbitrarily close.
"""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

import numpy as np

from propc.compiler.boxes import Box
from propc.compiler.layers import Layers
from propc.compiler.system import System
from propc.runtime.bounds.box_bounds import BoxBounds
from propc.runtime.bounds.kernel.data import ACTIVE, DEAD, HUGE, TINY, UNSTABLE
from propc.runtime.search.problem import Problem
from propc.runtime.search.splitting import Assessment, Boxes
from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.formula import Atom, Bounds, conjuncts
from propc.speclang.numbers import Array, Bools, Floats, Rationals

_MOST_GOALS = 64


class SlopeRule:
    def __init__(self, problem: Problem, rows: dict[int, Affine]) -> None:
        """`rows` are, by goal, the requirement's terms on the second run's outputs, and its constant."""
        system = System(problem.signature.of_run(0), problem.system.models[:1], None)
        inputs, outputs = system.signature.input_size, system.signature.output_size
        self._places, matrix = list(rows), np.zeros((len(rows), outputs))
        for line, row in zip(matrix, rows.values(), strict=True):
            for variable, coefficient in row.terms:
                line[variable - FIRST_OUTPUT - outputs] = coefficient
        self._offsets = Rationals.of(row.constant for row in rows.values()).round(np.float64, up=False)
        self._layers = system.layers.followed_by(None, matrix, np.zeros(len(rows)))
        self.kernel = BoxBounds(self._layers, [[0]])
        self.goals: Bools = np.isin(np.arange(len(problem.case.goals)), self._places)
        # Both runs' inputs lie in this one box, and so does the segment between them.
        lower, upper = problem.lower[:, problem.shared], problem.upper[:, problem.shared]
        self.lower, self.upper = lower.reshape(-1, inputs).min(0)[None], upper.reshape(-1, inputs).max(0)[None]
        self._steps = _differences(problem, lower.min(0), upper.max(0))
        self._influence = _influence(self._layers)

    @staticmethod
    def for_problem(problem: Problem) -> SlopeRule | None:
        signature, models, orders = problem.signature, problem.system.models, problem.system.orders
        if len(models) != 2 or models[0] is not models[1] or not np.array_equal(orders[0], orders[1]):
            return None
        outputs, rows = signature.output_size // 2, {}
        for goal, requirement in enumerate(problem.case.requirements):
            if isinstance(requirement.formula, Atom):
                row = signature.for_model(requirement.formula.margin)
                second = tuple(term for term in row.terms if term[0] >= FIRST_OUTPUT + outputs)
                if row.terms == tuple((variable - outputs, -coefficient) for variable, coefficient in second) + second:
                    rows[goal] = replace(row, terms=second)
        return SlopeRule(problem, rows) if 0 < len(rows) <= _MOST_GOALS else None

    def assess(self, boxes: Boxes) -> Assessment:
        self.kernel(boxes.lower, boxes.upper, np.zeros(boxes.bounds.shape, np.bool_), boxes.states, boxes.bounds)
        scores, centres = (boxes.upper - boxes.lower) * self._influence, boxes.lower / 2 + boxes.upper / 2
        return Assessment(self._lower_margins(boxes.states).T, scores, centres, np.zeros(len(centres)))

    def margins(self, points: Floats) -> Floats:
        """What the slope at each point alone would allow."""
        return self._lower_margins(np.where(self._layers.forward(points.T)[1].T > 0, ACTIVE, DEAD))

    def _lower_margins(self, states: Array) -> Floats:
        """Goals by boxes. A slope is an interval, as its centre and radius, and an unstable ReLU's is [0, 1]."""
        layers, rounding = self._layers.layers, self.kernel.rounding
        result = np.full((len(self.goals), len(states)), -np.inf)
        unstable, alive = states == UNSTABLE, states != DEAD
        for row, (place, offset) in enumerate(zip(self._places, self._offsets, strict=True)):
            centre, radius = np.zeros((2, *states.shape))
            centre[:, layers[-1].columns] = layers[-1].weight[row]
            radius[:, layers[-1].columns] = rounding * layers[-1].weight_sizes[row] + TINY
            end = states.shape[1]
            for layer in reversed(layers[:-1]):
                own = slice(end - len(layer.bias), end)
                lowest = np.minimum(centre[:, own] - radius[:, own], np.where(unstable[:, own], 0, np.inf))
                highest = np.maximum(centre[:, own] + radius[:, own], np.where(unstable[:, own], 0, -np.inf))
                lowest, highest = lowest * alive[:, own], highest * alive[:, own]
                slack = (highest - lowest) / 2 + rounding * (np.abs(lowest) + np.abs(highest))
                centre[:, layer.columns] += (lowest + highest) / 2 @ layer.weight
                radius[:, layer.columns] += slack @ layer.weight_sizes * (1 + rounding) + TINY
                end = own.start
            slopes = np.stack([centre - radius, centre + radius])[:, :, : self._layers.input_size]
            products = slopes[:, None] * self._steps[None, :, None]
            error = rounding * (np.abs(products).max(axis=(0, 1)).sum(axis=1) + abs(offset)) + TINY
            bounds = products.min(axis=(0, 1)).sum(axis=1) + offset - error
            result[place] = np.where(bounds < HUGE, bounds, -np.inf)
        return result


def _differences(problem: Problem, lower: Floats, upper: Floats) -> Floats:
    """Lower and upper ends of the second run's inputs minus the first's, from the boxes and the condition."""
    inputs = len(lower) // 2
    limits: list[tuple[int, bool, Fraction]] = []
    for term in conjuncts(problem.case.region.condition):
        if isinstance(term, Atom) and len(term.margin.terms) == 2:
            form = problem.signature.for_model(term.margin)
            (first, weight), (second, other_weight) = form.terms
            if second == first + inputs and weight == -other_weight:
                limits.append((first, other_weight < 0, -form.constant / other_weight))
    variables, is_upper = np.array([limit[:2] for limit in limits], np.int64).reshape(-1, 2).T
    stated = Bounds(
        variables, is_upper == 1, np.zeros(len(limits), np.bool_), Rationals.of(limit[2] for limit in limits)
    )
    box = Box.meeting([stated], inputs)
    ends = np.stack(
        [
            np.maximum(np.nextafter(lower[inputs:] - upper[:inputs], -np.inf), box.lower.round(np.float64, up=False)),
            np.minimum(np.nextafter(upper[inputs:] - lower[:inputs], np.inf), box.upper.round(np.float64, up=True)),
        ]
    )
    return np.where(problem.shared[inputs:] == problem.shared[:inputs], 0.0, ends)


def _influence(layers: Layers) -> Floats:
    """How strongly each input moves the neurons that read it."""
    totals = np.zeros(layers.value_count)
    for layer in layers.layers[:-1]:
        totals[layer.columns] += np.abs(layer.weight).sum(axis=0)
    return totals[: layers.input_size]
