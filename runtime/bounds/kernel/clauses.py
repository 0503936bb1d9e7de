"""Bounds a disjunction of rows by its best convex mix, optimised together with the slopes."""

import numpy as np

from propc.runtime.bounds.kernel.data import HUGE, TINY, Generators, Mixes, Values
from propc.runtime.bounds.kernel.forms import ERROR
from propc.runtime.bounds.kernel.substitution import back_substitute, improve_slopes, reset_slopes
from propc.runtime.native import WIDTH
from propc.runtime.native.building import compiled
from propc.runtime.native.lanes import Lanes, larger, load, repeat, store, total
from propc.speclang.numbers import Floats, Ints

# Each lane climbs with its own settings, and the best one counts.
_LANE_SETTINGS = np.array(
    [
        [1.0, 2.0, 4.0, 8.0, 1.0, 2.0, 4.0, 8.0],  # Step on the slopes.
        [0.15, 0.3, 0.15, 0.3, 0.6, 0.6, 0.3, 0.15],  # Step on the mix.
        [0.0, 0.0, 0.3, 0.3, 0.3, 1.0, 1.0, 1.0],  # First mix, from the best row alone (0) to all alike (1).
    ]
)
_EVEN_SAY = 0.2
_STEPS, _DECAY = 10, 0.75
_WITHIN_REACH = 0.25  # Climbing stops if a bound misses by more than this share of its slack.


@compiled
def _bound_mixes(values: Values, gens: Generators, mixes: Mixes, levels: int, rows: Ints) -> int:
    """Bound each lane's mix of `rows` into `mixes.result`, and return the best lane."""
    count, objective = gens.level_ends[levels], gens.objective
    errors = repeat(values.ranges, 0, 0) * 0.0
    for g in range(count):
        store(objective, g, 0, 0.0)
    for r in range(len(rows)):
        share = load(mixes.shares, r, 0)
        if total(share) != 0:
            errors = errors + share * repeat(values.limits, ERROR, rows[r])
            for g in range(count):
                store(objective, g, 0, load(objective, g, 0) + share * repeat(values.forms, rows[r], g))
    store(mixes.result, 0, 0, back_substitute(gens, levels, errors))
    best = 0
    for lane in range(WIDTH):
        if not mixes.result[0, lane] < HUGE:
            mixes.result[0, lane] = -np.inf
        if mixes.result[0, lane] > mixes.result[0, best]:
            best = lane
    return best


@compiled
def _improve_mixes(forms: Floats, point: Floats, mixes: Mixes, count: int, rows: Ints, rates: Lanes) -> None:
    """Shift each lane's mix towards the rows that are largest where its bound is attained."""
    mean = spread = weight = rates * 0.0
    for r in range(len(rows)):
        value = rates * 0.0
        for g in range(count):
            value = value + repeat(forms, rows[r], g) * load(point, g, 0)
        store(mixes.row_values, r, 0, value)
        mean = mean + value * load(mixes.shares, r, 0)
    for r in range(len(rows)):
        excess = load(mixes.row_values, r, 0) - mean
        spread = larger(spread, larger(0.0 - excess, excess))
    for r in range(len(rows)):
        step = rates * (load(mixes.row_values, r, 0) - mean) / (spread + TINY)
        store(mixes.shares, r, 0, larger(0.0, load(mixes.shares, r, 0) + step))
        weight = weight + load(mixes.shares, r, 0)
    for r in range(len(rows)):
        store(mixes.shares, r, 0, load(mixes.shares, r, 0) / weight)


@compiled
def bound_clause(values: Values, gens: Generators, mixes: Mixes, levels: int, rows: Ints) -> float:
    """A lower bound on the largest of `rows`. Unless it is positive, `mixes.best[0]` gets its coefficients."""
    count, size, settings = gens.level_ends[levels], len(rows), _LANE_SETTINGS
    bound, best_row, decay = -np.inf, 0, 1.0
    reset_slopes(gens, levels)
    # The steps before 0 bound each row alone, so the result is never worse than the best row's.
    alone = (size + WIDTH - 1) // WIDTH if size > 1 else 0
    for step in range(-alone, _STEPS):
        first_row = (step + alone) * WIDTH
        if step <= 0:
            evenness = load(settings, 2, 0)
            for r in range(size):
                share = evenness / float(size) + (1.0 - evenness) * (1.0 if r == best_row else 0.0)
                store(mixes.shares, r, 0, share * (1.0 if step == 0 else 0.0))
            for lane in range(WIDTH if step < 0 else 0):
                mixes.shares[(first_row + lane) % size, lane] = 1.0
        else:
            improve_slopes(gens, levels, load(settings, 0, 0) * decay)
            if size > 1:
                _improve_mixes(values.forms, gens.point, mixes, count, rows, load(settings, 1, 0) * decay)
            decay *= _DECAY
        lane = _bound_mixes(values, gens, mixes, levels, rows)
        if mixes.result[0, lane] > bound:
            bound, best_row = mixes.result[0, lane], (first_row + lane) % size
            if bound > 0:
                break
            for g in range(count):
                mixes.best[0, g] = gens.coefficients[g, lane]
        for g in range(count if step == 0 else 0):
            mixes.best[2, g] = gens.coefficients[g, WIDTH - 1]
        slack = 0.0
        for g in range(1 if size > 1 else gens.level_ends[0], count):
            slack += abs(mixes.best[0, g])
        if step > 0 and -bound > slack * (1.0 if levels == 0 else _WITHIN_REACH):
            break
    # The best mix may rest on a row that is negative somewhere in every part of the box, and splitting
    # for its sake alone would never end. So the even mix has a say in the split.
    for g in range(count if size > 1 and bound <= 0 else 0):
        mixes.best[0, g] += np.copysign(_EVEN_SAY * mixes.best[2, g], mixes.best[0, g])
    return float(bound)
