"""Proves a requirement on the difference between two runs of one model, by bounding the model's slope.

This searches one run's inputs, and does not mind that the two runs may be arbitrarily close.
"""

import numpy as np

from propc.compiler.differences import Differences
from propc.compiler.layers import Layers
from propc.runtime.bounds.box_bounds import BoxBounds
from propc.runtime.bounds.kernel.data import ACTIVE, DEAD, HUGE, TINY, UNSTABLE
from propc.runtime.search.problem import Problem
from propc.runtime.search.splitting import Assessment, Boxes
from propc.speclang.numbers import Array, Bools, Floats


class SlopeRule:
    def __init__(self, problem: Problem, differences: Differences) -> None:
        self._places, self._offsets = differences.goals, differences.offsets
        self._layers = differences.system.layers.followed_by(None, differences.rows, np.zeros(len(self._places)))
        self.kernel = BoxBounds(self._layers, [[0]])
        self.goals: Bools = np.isin(np.arange(len(problem.case.goals)), self._places)
        # One box for the whole region, since the segment between two inputs must lie in it.
        self.lower, self.upper, steps = differences.around(problem.lower.min(0)[None], problem.upper.max(0)[None])
        self._steps, self._influence = steps[:, 0], _influence(self._layers)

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


def _influence(layers: Layers) -> Floats:
    """How strongly each input moves the neurons that read it."""
    totals = np.zeros(layers.value_count)
    for layer in layers.layers[:-1]:
        totals[layer.columns] += np.abs(layer.weight).sum(axis=0)
    return totals[: layers.input_size]
