"""The kernel's entry point: bounds a batch of boxes, and says where each should be split."""

import numpy as np

from propc.runtime.bounds.kernel.clauses import bound_clause
from propc.runtime.bounds.kernel.data import TINY, Batch, Generators, Mixes, Network, Values
from propc.runtime.bounds.kernel.forms import ERROR, multiply, propagate
from propc.runtime.native.building import compiled
from propc.speclang.numbers import Floats

_THROUGH_GAPS = 0.7  # How much of a ReLU's range is blamed on earlier gaps, relative to the inputs.
_LINEAR_SHARE = 0.01


@compiled
def _blame_inputs(gens: Generators, levels: int, blame: Floats) -> None:
    """Turn a bound's coefficients into each input's share of its slack.

    A gap is as large as its ReLU's range, so its share passes to what makes up that range: inputs,
    and earlier gaps, which pass it on in turn.
    """
    first_gap, inner = gens.level_ends[0], gens.inner
    for g in range(gens.level_ends[levels]):
        blame[g] = abs(blame[g]) * (_LINEAR_SHARE if g < first_gap else 1.0)
    for level in range(levels, 0, -1):
        start = gens.level_ends[level - 1]
        for gap in range(start, gens.level_ends[level]):
            extent = TINY
            for g in range(1, start):
                extent += abs(inner[gap, g]) * (1.0 if g < first_gap else _THROUGH_GAPS)
            share = blame[gap] / extent
            for g in range(1, start):
                blame[g] += share * abs(inner[gap, g]) * (1.0 if g < first_gap else _THROUGH_GAPS)


@compiled
def bound_boxes(
    net: Network, values: Values, gens: Generators, mixes: Mixes, batch: Batch, start: int, stride: int
) -> None:
    """Work on every `stride`th box from `start`."""
    last, starts = len(net.ends) - 2, net.clause_starts
    for box in range(start, len(batch.lower), stride):
        lower, upper = batch.lower[box], batch.upper[box]
        levels = propagate(net, values, gens, mixes.result, lower, upper, batch.states[box])
        count = levels - levels
        for row in range(net.ends[last], net.ends[last + 1]):
            values.lengths[row] = 0
        for clause in range(len(starts) - 1):
            for place in range(starts[clause], starts[clause + 1] if batch.wanted[box, clause] else 0):
                row = values.targets[count] = net.clause_rows[place]
                count += values.lengths[row] == 0
                values.lengths[row] = 1
        multiply(net, values, last, count, gens.level_ends[levels])

        weakest, blame = np.inf, mixes.best[1]
        for clause in range(len(starts) - 1):
            if batch.wanted[box, clause]:
                rows = net.clause_rows[starts[clause] : starts[clause + 1]]
                bound = bound_clause(values, gens, mixes, levels, rows)
                # The shares of a mix add up to 1 only up to rounding.
                batch.bounds[box, clause] = max(batch.bounds[box, clause], bound - abs(bound) * net.rounding)
                if bound <= 0 and bound < weakest:
                    weakest, batch.errors[box] = bound, 0.0
                    for row in rows:
                        batch.errors[box] = max(batch.errors[box], values.limits[ERROR, row])
                    for g in range(gens.level_ends[levels]):
                        blame[g] = mixes.best[0, g]
        if weakest <= 0:
            for axis in range(len(lower)):
                batch.corners[box, axis] = lower[axis] if blame[axis + 1] > 0 else upper[axis]
            _blame_inputs(gens, levels, blame)
            for axis in range(len(lower)):
                batch.scores[box, axis] = blame[axis + 1]
