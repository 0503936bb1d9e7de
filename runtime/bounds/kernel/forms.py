"""Builds each value's form on a box, layer by layer."""

import numpy as np

from propc.runtime.bounds.kernel import data
from propc.runtime.bounds.kernel.data import ACTIVE, DEAD, HUGE, TILE, TINY, UNSTABLE, Generators, Network, Values
from propc.runtime.bounds.kernel.substitution import back_substitute, improve_slopes, reset_slopes
from propc.runtime.native import WIDTH
from propc.runtime.native.building import compiled
from propc.runtime.native.lanes import larger, load, repeat, store, total
from propc.speclang.numbers import Array, Floats

ERROR, LOWER, UPPER = range(3)  # The rows of `Values.limits`.
_HALF = WIDTH // 2
_SLOPE_RATE = 3.0
_GAPS_PER_INPUT = 64  # With more, splitting removes gaps faster than back-substitution can shrink them.


@compiled
def multiply(net: Network, values: Values, layer: int, count: int, generators: int) -> None:
    """Form, error and first bounds of `count` targets in `layer`, from the alive values that it reads."""
    forms, weights, alive, targets, limits = (values.forms, net.weights, values.alive, values.targets, values.limits)
    length = (generators + WIDTH - 1) // WIDTH * WIDTH
    before = values.alive_before
    first, last = before[net.layer_reads[layer, 0]], before[net.layer_reads[layer, 1]]
    for k in range(first, last):
        for column in range(values.lengths[alive[k]], length, WIDTH):
            store(forms, alive[k], column, 0.0)
    zero = repeat(values.ranges, 0, 0) * 0.0
    for t in range(0, count, TILE):
        v0, v1 = targets[t], targets[min(t + 1, count - 1)]
        v2, v3 = targets[min(t + 2, count - 1)], targets[min(t + 3, count - 1)]
        w0, w1, w2, w3 = net.weights_at[v0], net.weights_at[v1], net.weights_at[v2], net.weights_at[v3]
        low = before[min(net.reads[v0, 0], net.reads[v1, 0], net.reads[v2, 0], net.reads[v3, 0])]
        high = before[max(net.reads[v0, 1], net.reads[v1, 1], net.reads[v2, 1], net.reads[v3, 1])]
        for column in range(0, length, WIDTH):
            a0 = a1 = a2 = a3 = zero
            for k in range(low, high):
                source = alive[np.uintp(k)]
                entries = load(forms, source, column)
                a0 = a0 + repeat(weights, 0, w0 + source) * entries
                a1 = a1 + repeat(weights, 0, w1 + source) * entries
                a2 = a2 + repeat(weights, 0, w2 + source) * entries
                a3 = a3 + repeat(weights, 0, w3 + source) * entries
            store(forms, v0, column, a0)
            store(forms, v1, column, a1)
            store(forms, v2, column, a2)
            store(forms, v3, column, a3)
    start, end = net.ends[layer], net.ends[layer + 1]
    for value in range(start, end, WIDTH):
        error = load(net.biases, 1, value) * net.rounding + TINY
        for k in range(first, last):
            source = alive[np.uintp(k)]
            size = load(net.sizes, 0, net.sizes_at[layer] + source * (end - start) + value)
            error = error + repeat(limits, ERROR, source) * size
        store(limits, ERROR, value, error * (1.0 + net.rounding))
    for t in range(count):
        value = targets[t]
        forms[value, 0] += net.biases[0, value]
        centre = radius = size = zero
        for column in range(0, length, WIDTH):
            entries = load(forms, value, column)
            sizes = larger(0.0 - entries, entries)
            centre = centre + entries * load(values.ranges, 0, column)
            radius = radius + sizes * load(values.ranges, 1, column)
            size = size + sizes
        # The error includes what any later sum can lose on this form, per unit of its weight there.
        limits[ERROR, value] += net.rounding * total(size)
        limits[LOWER, value] = total(centre - radius) - limits[ERROR, value]
        limits[UPPER, value] = total(centre + radius) + limits[ERROR, value]
        values.lengths[value] = length


@compiled
def _tighten(values: Values, gens: Generators, result: Floats, levels: int, count: int) -> None:
    """Improve both bounds of `count` targets by back-substitution, before and after one step on the slopes."""
    limits = values.limits
    for t in range(0, count, _HALF):
        for lane in range(_HALF):
            value = values.targets[min(t + lane, count - 1)]
            for g in range(gens.level_ends[levels]):
                gens.objective[g, lane] = values.forms[value, g]
                gens.objective[g, lane + _HALF] = -values.forms[value, g]
            result[0, lane] = result[0, lane + _HALF] = limits[ERROR, value]
        errors = load(result, 0, 0)
        reset_slopes(gens, levels)
        for step in range(2):
            if step:
                improve_slopes(gens, levels, errors * 0.0 + _SLOPE_RATE)
            store(result, 0, 0, back_substitute(gens, levels, errors))
            for lane in range(_HALF):
                value = values.targets[min(t + lane, count - 1)]
                if limits[LOWER, value] < result[0, lane] < HUGE:
                    limits[LOWER, value] = result[0, lane]
                if -limits[UPPER, value] < result[0, lane + _HALF] < HUGE:
                    limits[UPPER, value] = -result[0, lane + _HALF]


@compiled
def _relax(values: Values, gens: Generators, rounding: float, value: int, gap: int) -> None:
    """Turn the form of an unstable ReLU's input into that of its result, with the new generator `gap`."""
    forms, limits, length = values.forms, values.limits, values.lengths[value]
    lower, upper = limits[LOWER, value], limits[UPPER, value]
    chord = upper / (upper - lower)
    height = max(-chord * lower, (1 - chord) * upper) * (1 + rounding) + TINY
    has_room = gap < forms.shape[1]
    for column in range(0, length, WIDTH):
        entries = load(forms, value, column)
        store(gens.inner, gap, column, entries)
        store(forms, value, column, entries * chord)
    if has_room:
        values.lengths[value] = gap // WIDTH * WIDTH + WIDTH
        for column in range(length, values.lengths[value], WIDTH):
            store(forms, value, column, 0.0)
        forms[value, gap] = height
    # relu(z) >= a * z for any a in [0, 1], which gives the gap the slope (a - chord) / height.
    gens.relus[gap, data.LEAST] = -chord / height * (1 - rounding)
    gens.relus[gap, data.MOST] = (1 - chord) / height * (1 - rounding)
    gens.relus[gap, data.DEFAULT] = gens.relus[gap, data.MOST if upper > -lower else data.LEAST]
    gens.relus[gap, data.RATE] = 1 / (height * (upper - lower))
    gens.relus[gap, data.ERROR] = limits[ERROR, value]
    limits[ERROR, value] = chord * limits[ERROR, value] + height * (rounding + (not has_room))


@compiled
def propagate(
    net: Network, values: Values, gens: Generators, result: Floats, lower: Floats, upper: Floats, states: Array
) -> int:
    """Build the forms of all alive values on one box. Returns the number of levels of gaps."""
    inputs, limits, targets = net.ends[0], values.limits, values.targets
    generators, alive, levels = inputs + 1, inputs, inputs - inputs
    for value in range(inputs):
        values.lengths[value] = (value + 1) // WIDTH * WIDTH + WIDTH
        for column in range(0, values.lengths[value], WIDTH):
            store(values.forms, value, column, 0.0)
        values.forms[value, 0] = (lower[value] + upper[value]) / 2
        values.forms[value, value + 1] = (upper[value] - lower[value]) / 2
        limits[ERROR, value] = 2 * net.rounding * max(abs(lower[value]), abs(upper[value])) + TINY
        values.alive[value], values.alive_before[value + 1] = value, value + 1
    gens.level_ends[0] = generators
    for layer in range(len(net.ends) - 2):
        count = unsure = inputs - inputs  # Not a literal 0, for which numba would compile each callee again.
        for value in range(net.ends[layer], net.ends[layer + 1]):
            targets[count] = value
            count += states[value] != DEAD
        multiply(net, values, layer, count, generators)
        for t in range(count if 0 < generators - inputs - 1 <= _GAPS_PER_INPUT * inputs else 0):
            value = targets[unsure] = targets[t]
            unsure += (states[value] == UNSTABLE) & (limits[LOWER, value] < 0) & (limits[UPPER, value] > 0)
        _tighten(values, gens, result, levels, unsure)
        for value in range(net.ends[layer], net.ends[layer + 1]):
            if states[value] == UNSTABLE:
                if limits[UPPER, value] <= 0:
                    states[value] = DEAD
                elif limits[LOWER, value] >= 0:
                    states[value] = ACTIVE
                else:
                    _relax(values, gens, net.rounding, value, generators)
                    generators = min(generators + 1, values.forms.shape[1])
            values.alive[alive] = value
            alive += states[value] != DEAD
            values.alive_before[value + 1] = alive
        if generators > gens.level_ends[levels]:
            levels += 1
            gens.level_ends[levels] = generators
    return int(levels)
